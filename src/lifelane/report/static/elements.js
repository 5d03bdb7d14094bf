"use strict";

const collator = new Intl.Collator("en", { numeric: true });

/** Return a new element. Strings among `children` become text nodes, and are never parsed. */
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function formatInteger(value) {
  return value.toLocaleString("en-US");
}

function matchesQuery(text, query) {
  return text.toLowerCase().includes(query.trim().toLowerCase());
}

/** Return a search field that calls `onInput` with its value. */
function createSearchField(placeholder, onInput) {
  const field = createElement("input", { type: "search", placeholder, ariaLabel: placeholder });
  field.addEventListener("input", () => onInput(field.value));
  return field;
}

/** Displays a prefix of a list in `container`, which the button in `footer` extends. */
class PagedList {
  #container;
  #pageSize;
  #createItem;
  #items = [];
  #status = createElement("span");
  #button = createElement("button", { type: "button" }, "Show more");
  footer = createElement("div", { className: "pager" }, this.#status, this.#button);

  constructor(container, pageSize, createItem) {
    this.#container = container;
    this.#pageSize = pageSize;
    this.#createItem = createItem;
    this.#button.addEventListener("click", () => this.#appendPage());
  }

  setItems(items) {
    this.#items = items;
    this.#container.replaceChildren();
    this.#appendPage();
  }

  /** Double the number of displayed items, so that a long list takes few clicks. */
  #appendPage() {
    const total = this.#items.length;
    const start = this.#container.childElementCount;
    const end = Math.min(total, Math.max(this.#pageSize, 2 * start));
    for (const item of this.#items.slice(start, end)) {
      this.#container.append(this.#createItem(item));
    }
    this.#status.textContent = total
      ? `${formatInteger(end)} of ${formatInteger(total)}`
      : "No matches";
    this.#button.hidden = end === total;
  }
}
