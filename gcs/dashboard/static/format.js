// Numbers, amounts and times as people read them.

const NUMBER = new Intl.NumberFormat("en", { maximumFractionDigits: 4 });
const ROUGH = new Intl.NumberFormat("en", { maximumFractionDigits: 1 });
const BYTES = ["B", "KiB", "MiB", "GiB", "TiB", "PiB"];
const SPANS = [
  [86400, "d"],
  [3600, "h"],
  [60, "min"],
];

export const number = (value) => NUMBER.format(value);
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const sum = (values) => values.reduce((a, b) => a + b, 0);
export const capital = (text) => text.charAt(0).toUpperCase() + text.slice(1);
export const moment = (time) => new Date(time * 1000).toLocaleString();

/** A share. Only none is 0%, and only all is 100%. */
export function percent(share) {
  const whole = Math.round(share * 100);
  if (whole === 0 && share > 1e-9) return "<1%";
  return whole === 100 && share < 1 - 1e-9 ? ">99%" : `${whole}%`;
}

function size(bytes) {
  const power = Math.max(
    0,
    BYTES.findLastIndex((_, index) => bytes >= 1024 ** index),
  );
  return bytes ? `${ROUGH.format(bytes / 1024 ** power)} ${BYTES[power]}` : "0";
}

/** Amounts of one resource, as in "48 GiB / 1 TiB". */
export const amounts = (name, ...values) => values.map(name === "memory" ? size : number).join(" / ");

/** A mean amount, with no more digits than matter. */
export const rough = (name, value) => amounts(name, Number(value.toPrecision(3)));

/** As in "8 GPU, 64 CPU, 512 GiB". */
export function resources(given) {
  return Object.entries(given)
    .sort(([a], [b]) => (b === "GPU") - (a === "GPU"))
    .map(([name, value]) => amounts(name, value) + (name === "memory" ? "" : ` ${name}`))
    .join(", ");
}

const unitOf = (seconds) => SPANS.find(([size]) => seconds >= size) ?? [1, "s"];

/** A length of time that was asked for, as in "1.5 h". */
export function span(seconds) {
  const [size, unit] = unitOf(seconds);
  return `${ROUGH.format(seconds / size)} ${unit}`;
}

export function duration(seconds) {
  const [size, unit] = unitOf(seconds);
  return `${Math.floor(Math.max(0, seconds) / size)} ${unit}`;
}
