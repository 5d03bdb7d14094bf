/** Highlight the row that `slider` selects. The stylesheet hides the other fine-grained rows. */
function initializeThresholds(slider, rows) {
  function selectRow() {
    for (const row of rows)
      row.classList.toggle("selected", row.sectionRowIndex === slider.valueAsNumber);
    slider.ariaValueText = rows[slider.value].cells[0].textContent;
  }
  slider.addEventListener("input", selectRow);
  selectRow();
}

document.querySelectorAll("table.sortable").forEach(initializeTable);
document.querySelectorAll("[data-gallery]").forEach(initializeGallery);
document.querySelectorAll("#mistake-filters").forEach(initializeMistakes);
initializeThresholds(
  document.getElementById("threshold"),
  document.querySelectorAll("#threshold-table tbody tr"),
);
document.getElementById("zoom").addEventListener("click", (event) => {
  if (event.target === event.currentTarget) event.currentTarget.close(); // a click on the backdrop
});
