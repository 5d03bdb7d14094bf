// Operates the reports in the iframes of a harness page, and writes what they display to its <pre>.
const WIDTHS = [390, 600, 768, 901, 1100, 1280, 1920];

class ReportDriver {
  constructor(frame) {
    this.frame = frame;
    this.document = frame.contentDocument;
  }

  selectAll(selector) {
    return [...this.document.querySelectorAll(selector)];
  }

  enterValue(selector, value) {
    const field = this.document.querySelector(selector);
    field.value = value;
    field.dispatchEvent(new Event("input", { bubbles: true }));
  }

  clickText(selector, text) {
    this.selectAll(selector)
      .find((element) => element.textContent === text)
      .click();
  }

  showAll(selector) {
    const button = this.document.querySelector(`${selector} .pager button`);
    while (button && !button.hidden) button.click();
  }

  readRows(tableId) {
    const rows = this.selectAll(`#${tableId} tbody tr`).filter((row) => row.checkVisibility());
    return rows.map((row) => [...row.cells].map((cell) => cell.textContent));
  }

  readFields(element) {
    const rows = [...element.querySelectorAll("[data-field]")];
    return Object.fromEntries(rows.map((row) => [row.dataset.field, row.lastChild.textContent]));
  }

  readMistakes() {
    this.showAll("#mistake-gallery");
    return this.selectAll("#mistake-gallery .card").map((card) => ({
      id: card.dataset.id,
      ...this.readFields(card),
    }));
  }

  /** Return the faults of the layout at `width`. Only the matrix and the sweep may scroll. */
  listLayoutFaults(width) {
    this.frame.width = width;
    const { scrollWidth, clientWidth } = this.document.documentElement;
    const faults = scrollWidth > clientWidth ? ["the page scrolls horizontally"] : [];
    for (const element of this.selectAll(".table, .card, .metric, .banner, .confusions")) {
      const name = element.firstElementChild?.id || element.className;
      const mayScroll = width < 1280 && ["matrix", "sweep-table"].includes(name);
      if (element.scrollWidth > element.clientWidth + 1 && !mayScroll)
        faults.push(`${name} overflows`);
    }
    const blocks = this.selectAll(
      ".table, .card, .metric, .banner, .confusions, h2, h3, section > img, .plots img",
    );
    const rectangles = blocks.map((element) => element.getBoundingClientRect());
    rectangles.forEach((first, index) => {
      for (const second of rectangles.slice(0, index)) {
        const overlapWidth =
          Math.min(first.right, second.right) - Math.max(first.left, second.left);
        const overlapHeight =
          Math.min(first.bottom, second.bottom) - Math.max(first.top, second.top);
        if (overlapWidth > 1 && overlapHeight > 1)
          faults.push(`${blocks[index].outerHTML.slice(0, 60)} overlaps`);
      }
    });
    return faults.map((fault) => `${width} px: ${fault}`);
  }

  readZoomedMistake() {
    this.document.querySelector("#mistake-gallery .viewport").click();
    const dialog = this.document.querySelector("dialog[open]");
    const [crop, box] = [".crop", ".box"].map((name) =>
      dialog.querySelector(name).getBoundingClientRect(),
    );
    const result = { fields: this.readFields(dialog), crop_width: crop.width, box: box.toJSON() };
    dialog.close();
    return result;
  }

  collectResults() {
    const { className, query } = this.frame.dataset;
    for (const details of this.selectAll("details")) details.open = true;
    const results = { layout_faults: WIDTHS.flatMap((width) => this.listLayoutFaults(width)) };
    results.invalid_image_count = this.selectAll("img").filter(
      (image) => !image.naturalWidth,
    ).length;
    results.headline = this.selectAll(".metric b").map((element) => element.textContent);
    results.matrix = this.readRows("matrix");
    results.comparisons = this.readRows("class-comparisons");
    this.enterValue("#threshold", 73);
    results.thresholds = this.readRows("threshold-table");

    this.showAll("#classes");
    results.classes = this.readRows("class-table");
    this.clickText("#class-table thead button", "Predicted");
    this.clickText("#class-table thead button", "Predicted");
    results.sorted_classes = this.readRows("class-table");
    if (this.document.querySelector("#classes input"))
      this.enterValue("#classes input", className.toUpperCase());
    results.found_classes = this.readRows("class-table").map(([name]) => name);

    this.clickText("#class-table .link", className);
    this.enterValue("#mistake-filters [name=order]", "confident");
    results.class_mistakes = this.readMistakes();
    results.confusions = this.selectAll(".confusions button").map((button) =>
      [...button.children].map((cell) => cell.textContent),
    );
    this.document.querySelector(".confusions button").click();
    results.pair_mistakes = this.readMistakes();
    results.zoom = this.readZoomedMistake();
    this.document.querySelector("#matrix button").click();
    results.cell_mistakes = this.readMistakes();
    this.document.querySelector("#mistake-filters").reset();
    this.enterValue("#mistake-filters [name=query]", query);
    results.found_mistakes = this.readMistakes();

    results.injected_count = this.selectAll("kbd").length;
    results.requests = this.frame.contentWindow.performance
      .getEntriesByType("resource")
      .map(({ name }) => name);
    return results;
  }
}

addEventListener("load", () => {
  const results = [...document.querySelectorAll("iframe")].map((frame) => {
    try {
      return new ReportDriver(frame).collectResults();
    } catch (error) {
      return { error: error.stack };
    }
  });
  document.querySelector("pre").textContent = JSON.stringify(results);
});
