const TABLE_PAGE_SIZE = 15;

/** Return the number at the start of `cell`, or NaN. */
function parseCellNumber(cell) {
  return parseFloat(cell.textContent.replaceAll(",", ""));
}

/** Return `rows` sorted by the column of `header`. Cells without a number come last. */
function sortRows(rows, header) {
  const sign = header.ariaSort === "ascending" ? 1 : -1;
  const isText = header.classList.contains("text");
  const entries = rows.map((row) => {
    const cell = row.cells[header.cellIndex];
    return { row, key: isText ? cell.textContent : parseCellNumber(cell) };
  });
  const compareKeys = isText
    ? (left, right) => sign * collator.compare(left, right)
    : (left, right) => Number.isNaN(left) - Number.isNaN(right) || sign * (left - right);
  return entries.sort((left, right) => compareKeys(left.key, right.key)).map(({ row }) => row);
}

/** Make `table` sortable. A long table also gets pages, and a search of its row headers. */
function initializeTable(table) {
  const headers = [...table.tHead.rows[0].cells];
  const list = new PagedList(table.tBodies[0], TABLE_PAGE_SIZE, (row) => row);
  let rows = [...table.tBodies[0].rows];
  let query = "";

  function updateRows() {
    list.setItems(rows.filter((row) => matchesQuery(row.cells[0].textContent, query)));
  }

  for (const header of headers) {
    const button = createElement("button", { type: "button" }, ...header.childNodes);
    header.append(button);
    button.addEventListener("click", () => {
      const direction = header.ariaSort === "ascending" ? "descending" : "ascending";
      for (const other of headers) other.ariaSort = other === header ? direction : null;
      rows = sortRows(rows, header);
      updateRows();
    });
  }
  if (rows.length > TABLE_PAGE_SIZE) {
    const field = createSearchField(
      `Search ${formatInteger(rows.length)} rows by name`,
      (value) => {
        query = value;
        updateRows();
      },
    );
    table.parentElement.before(field);
    table.parentElement.after(list.footer);
  }
  updateRows();
}
