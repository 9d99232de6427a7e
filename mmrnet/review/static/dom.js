// Building elements. Text is only ever added as text, so nothing from a table can become markup.

export const byId = (id) => document.getElementById(id);

/** Make an element from "tag.class.class", and from children of which empty ones are left out. */
export function make(name, properties, ...children) {
  const [tag, ...classes] = name.split(".");
  const element = Object.assign(document.createElement(tag), properties);
  element.classList.add(...classes.filter(Boolean));
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** A button that runs one of the viewer's commands. */
export function commandButton(name, command, label, key) {
  const button = make(name, {}, label, " ", make("kbd", {}, key));
  button.dataset.command = command;
  return button;
}
