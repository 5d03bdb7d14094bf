const CONFUSION_PAGE_SIZE = 12;
const MISTAKE_ORDERS = {
  classes: () => 0, // the embedded order
  confident: (left, right) => right.probability - left.probability,
  uncertain: (left, right) => left.probability - right.probability,
  frame: (left, right) => collator.compare(left.frame, right.frame),
};
const labeledCounts = galleries.labeled_counts;

/** Fill `select` with all classes. An option's value is the index of its name. */
function fillClassSelect(select) {
  const indices = [...labeledCounts.keys()];
  indices.sort((left, right) => collator.compare(getName(left), getName(right)));
  select.append(new Option("All classes", ""));
  for (const index of indices) select.append(new Option(getName(index), index));
}

/** The list of confusions and the gallery of mistakes, both filtered by `form`. */
class MistakeExplorer {
  #form;
  #confusions;
  #cards = createCardList(document.getElementById("mistake-gallery"));

  constructor(form) {
    this.#form = form;
    const list = createElement("div", { className: "confusions" });
    this.#confusions = new PagedList(list, CONFUSION_PAGE_SIZE, (pair) =>
      this.#createConfusion(pair),
    );
    document.getElementById("confusions").append(list, this.#confusions.footer);
    fillClassSelect(form.elements.label);
    fillClassSelect(form.elements.prediction);
    form.addEventListener("input", () => this.#updateLists());
    form.addEventListener("submit", (event) => event.preventDefault());
    form.addEventListener("reset", (event) => {
      event.preventDefault();
      this.selectClasses("", "");
    });
    this.#updateLists();
  }

  /** Show the mistakes with the name indices `label` and `prediction`; "" matches any class. */
  selectClasses(label, prediction) {
    const fields = this.#form.elements;
    fields.query.value = "";
    fields.label.value = label;
    fields.prediction.value = prediction;
    this.#updateLists();
  }

  #updateLists() {
    const { query, label, prediction, order } = Object.fromEntries(new FormData(this.#form));
    const isSelected = (labelIndex, predictionIndex) =>
      ["", `${labelIndex}`].includes(label) && ["", `${predictionIndex}`].includes(prediction);
    const cards = galleries.mistakes.filter(
      (card) => isSelected(card.label, card.prediction) && matchesCard(card, query),
    );
    this.#cards.setItems(cards.sort(MISTAKE_ORDERS[order]));
    const matchedPairs = new Set(cards.map((card) => `${card.label} ${card.prediction}`));
    const isMatched = (left, right) =>
      matchedPairs.has(`${left} ${right}`) ||
      matchesQuery(`${getName(left)}\n${getName(right)}`, query);
    this.#confusions.setItems(
      galleries.confusions.filter(
        ([left, right]) => isSelected(left, right) && isMatched(left, right),
      ),
    );
  }

  #createConfusion([label, prediction, count]) {
    const labeledCount = labeledCounts[label];
    const button = createElement(
      "button",
      { type: "button" },
      createElement(
        "span",
        {},
        createElement("bdi", {}, getName(label)),
        createElement("small", {}, " as "),
        createElement("bdi", {}, getName(prediction)),
      ),
      createElement(
        "span",
        { className: "count" },
        `${formatInteger(count)} of ${formatInteger(labeledCount)}`,
      ),
    );
    button.style.setProperty("--share", `${(100 * count) / labeledCount}%`);
    button.addEventListener("click", () => this.selectClasses(label, prediction));
    return button;
  }
}

/** Create the explorer, and link the class table and the confusion matrix to it. */
function initializeMistakes(form) {
  const explorer = new MistakeExplorer(form);
  document.querySelector("main").addEventListener("click", (event) => {
    const { label, prediction = "" } = event.target.closest("[data-label]")?.dataset ?? {};
    if (label === undefined) return;
    explorer.selectClasses(label, prediction);
    form.closest("section").scrollIntoView();
  });
}
