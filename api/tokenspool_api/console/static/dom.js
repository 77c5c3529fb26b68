// Building the page. Strings only ever become text nodes, so no model output or name can be markup.

export const byId = (id) => document.getElementById(id);

export function el(tagAndClasses, ...children) {
  const [tag, ...classes] = tagAndClasses.split(".");
  const node = document.createElement(tag || "div");
  node.classList.add(...classes);
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

export function button(label, action) {
  const node = el("button", label);
  node.addEventListener("click", (event) => {
    event.preventDefault();
    action();
  });
  return node;
}

export function meter(label, share, figure) {
  const fill = el(".fill");
  fill.style.width = `${Math.min(100, 100 * share)}%`;
  return el(".meter", el(".caption", el("span", label), el("span", figure)), el(".track", fill));
}

// Draws again only the rows whose data changed, so that a selection or an open row survives a refresh.
export function renderList(container, items, render) {
  const old = new Map([...container.children].map((row) => [row.dataset.id, row]));
  items.forEach((item, index) => {
    const state = JSON.stringify(item);
    let row = old.get(item.id);
    if (row?.state !== state) {
      const fresh = Object.assign(render(item), { state, open: row?.open });
      fresh.dataset.id = item.id;
      row?.remove();
      row = fresh;
    }
    if (container.children[index] !== row) container.insertBefore(row, container.children[index] ?? null);
  });
  while (container.children.length > items.length) container.lastChild.remove();
}
