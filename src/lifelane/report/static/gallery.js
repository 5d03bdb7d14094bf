// A card is one sample: {id, frame, box, label, set?}, with either {prediction, probability,
// baseline?, best?} or {suggestion, margin}. Classes and sets are indices into `galleries.names`.
const galleries = JSON.parse(document.getElementById("galleries").textContent);
const GALLERY_PAGE_SIZE = 12;

function getName(index) {
  return galleries.names[index];
}

function matchesCard(card, query) {
  const names = [card.label, card.prediction, card.suggestion, card.set].map(getName);
  return matchesQuery([...names, card.frame, card.id].join("\n"), query);
}

/** Return the crop at its aspect ratio in the frame, with its box drawn. */
function createCrop({ uri, aspect_ratio: aspectRatio, box }) {
  const crop = createElement(
    "span",
    { className: "crop" },
    createElement("img", { src: uri, alt: "" }),
  );
  crop.style.width = `${100 * Math.min(1, aspectRatio)}%`;
  crop.style.height = `${100 * Math.min(1, 1 / aspectRatio)}%`;
  if (box) {
    const outline = createElement("span", { className: "box" });
    const [left, top, width, height] = box.map((fraction) => `${100 * fraction}%`);
    Object.assign(outline.style, { left, top, width, height });
    crop.append(outline);
  }
  return crop;
}

function formatBox([x, y, width, height]) {
  return `x ${x}, y ${y}, ${width} × ${height}`;
}

/** Return the fields of `card` as [title, text]. */
function listCardFields(card) {
  return [
    ["label", getName(card.label)],
    ["predicted", getName(card.prediction)],
    ["probability", card.probability?.toFixed(4)],
    ["baseline", getName(card.baseline)],
    ["best release", getName(card.best)],
    ["suggested", getName(card.suggestion)],
    ["margin", card.margin?.toFixed(2)],
    ["frame", card.frame],
    ["box", card.box ? formatBox(card.box) : undefined],
    ["set", getName(card.set)],
  ].filter(([, text]) => text !== undefined);
}

function createFieldList(fields) {
  const rows = fields.map(([title, text]) => {
    const row = createElement(
      "div",
      {},
      createElement("dt", {}, title),
      createElement("dd", {}, text),
    );
    row.dataset.field = title;
    return row;
  });
  return createElement("dl", {}, ...rows);
}

function showEnlargedCard(card) {
  const dialog = document.getElementById("zoom");
  const crop = galleries.crops[card.id];
  dialog.firstElementChild.replaceChildren(
    createElement("div", { className: "viewport" }, crop ? createCrop(crop) : "Crop not embedded"),
    createFieldList([...listCardFields(card), ["id", card.id]]),
  );
  dialog.showModal();
}

function createCard(card) {
  const crop = galleries.crops[card.id];
  const button = createElement(
    "button",
    { type: "button", className: "viewport", ariaLabel: `Enlarge ${card.frame}` },
    crop ? createCrop(crop) : "Crop not embedded",
  );
  button.addEventListener("click", () => showEnlargedCard(card));
  const figure = createElement(
    "figure",
    { className: "card" },
    button,
    createFieldList(listCardFields(card)),
  );
  figure.dataset.id = card.id;
  return figure;
}

/** Add an empty grid of cards to `container`, and return its list. */
function createCardList(container) {
  const grid = createElement("div", { className: "cards" });
  const list = new PagedList(grid, GALLERY_PAGE_SIZE, createCard);
  container.append(grid, list.footer);
  return list;
}

/** Fill `container` with the cards that its `data-gallery` attribute names. */
function initializeGallery(container) {
  const cards = galleries[container.dataset.gallery];
  const list = createCardList(container);
  const showMatches = (query) => list.setItems(cards.filter((card) => matchesCard(card, query)));
  if (cards.length > GALLERY_PAGE_SIZE) {
    container.prepend(createSearchField("Search by class, frame, increment or id", showMatches));
  }
  showMatches("");
}
