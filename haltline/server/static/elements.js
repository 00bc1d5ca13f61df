"use strict";
// Text from the user or the model only ever goes into the page as text nodes.

const byId = (id) => document.getElementById(id);
const shown = (value) => (value == null ? "–" : String(Number(value.toPrecision(3))));
const unit = (logOdds) => 1 / (1 + Math.exp(-logOdds));

function html(tag, className, ...children) {
  const node = Object.assign(document.createElement(tag), { className });
  node.append(...children);
  return node;
}

function svg(tag, attributes, ...children) {
  const node = document.createElementNS(byId("curve").namespaceURI, tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

function scale(from, to, start, end) {
  return (value) => start + ((value - from) / (to - from)) * (end - start);
}
