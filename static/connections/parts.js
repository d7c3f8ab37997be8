// Decides which of a connection's parts a form shows. The server puts `data-schemes` and `data-needs` on each.

export function takesPart(url, { schemes }) {
  const scheme = /^\s*([a-z0-9_]+)[a-z0-9_+]*:/i.exec(url)?.[1].toLowerCase();
  return schemes.split(" ").includes(scheme);
}

export function isPremature({ form, value, dataset }) {
  return value === "" && form.elements[dataset.needs || ""]?.value === "";
}
