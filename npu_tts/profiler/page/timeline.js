"use strict";
// Draws the lanes of lanes.py. Times are microseconds.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const canvas = byId("timeline");
const pen = canvas.getContext("2d");
const AXIS = 22, TITLE = 18, BLOCK = 30, LANE = TITLE + BLOCK + 4, NARROWEST = 2;
let from = 0, span = data.length, dragging = null;

const duration = (us) => (us < 1000 ? `${us.toFixed(2)} us` : `${(us / 1000).toFixed(3)} ms`);
const timeAt = (x) => from + (x / canvas.clientWidth) * span;

function describe(lane, i) {
  const stage = data.stages[lane.stage[i]], label = data.labels[lane.label[i]];
  if (lane.count[i] > 1) return `${lane.count[i]} merged, around ${stage}, ${Math.round(100 * lane.fill[i])}% busy`;
  return label ? `${label}, in ${stage}` : stage;
}

function drawAxis(width, height, theme) {
  const power = 10 ** Math.floor(Math.log10((span * 110) / width));
  const step = power * [1, 2, 5, 10].find((times) => (times * power * width) / span >= 110);
  for (let tick = Math.ceil(from / step); tick * step <= from + span; tick++) {
    const x = ((tick * step - from) / span) * width;
    pen.fillStyle = theme("--line");
    pen.fillRect(x, 4, 1, height);
    pen.fillStyle = theme("--faint");
    pen.fillText(`${+((tick * step) / 1000).toFixed(4)} ms`, x + 4, 14);
  }
}

function drawLane(lane, top, width) {
  const captions = []; // drawn last, since streams overlap
  for (let i = 0; i < lane.start.length && lane.start[i] <= from + span; i++) {
    const left = Math.max(0, ((lane.start[i] - from) / span) * width);
    const size = Math.min(width, ((lane.start[i] + lane.length[i] - from) / span) * width) - left;
    if (size < 0) continue;
    pen.globalAlpha = Math.max(0.25, lane.fill[i]);
    pen.fillStyle = data.colours[lane.stage[i]];
    pen.fillRect(left, top, Math.max(size, lane.start.length < width ? 1 : 0.1), BLOCK);
    pen.globalAlpha = 1;
    const text = data.labels[lane.label[i]] || data.stages[lane.stage[i]];
    if (size > 30 && lane.count[i] === 1 && pen.measureText(text).width + 8 < size) captions.push([text, left]);
  }
  pen.fillStyle = "#000";
  for (const [text, left] of captions) pen.fillText(text, left + 4, top + 19);
}

function draw() {
  const width = canvas.clientWidth, height = AXIS + LANE * data.lanes.length, style = getComputedStyle(canvas);
  const theme = (name) => style.getPropertyValue(name);
  canvas.style.height = `${height}px`;
  canvas.width = width * devicePixelRatio;
  canvas.height = height * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "12px system-ui, sans-serif";
  drawAxis(width, height, theme);
  data.lanes.forEach((lane, row) => {
    pen.fillStyle = theme("--ink");
    pen.fillText(lane.title, 4, AXIS + row * LANE + 13);
    drawLane(lane, AXIS + row * LANE + TITLE, width);
  });
  byId("range").textContent = `${duration(from)} to ${duration(from + span)}`;
}

function move(start, length = span) {
  span = length;
  from = Math.min(Math.max(start, 0), data.length - span);
  draw();
}

function zoom(factor, around = from + span / 2) {
  const length = Math.min(Math.max(span * factor, NARROWEST), data.length);
  move(around - ((around - from) * length) / span, length);
}

function point(event) {
  const lane = data.lanes[Math.floor((event.offsetY - AXIS) / LANE)];
  const time = timeAt(event.offsetX), slack = span / canvas.clientWidth;
  const within = (reach) => lane.start.findLastIndex((at, i) => at - reach <= time && time <= at + lane.length[i] + reach);
  const i = lane ? [0, slack].map(within).find((index) => index >= 0) : undefined;
  byId("detail").textContent =
    i === undefined ? "" : `${describe(lane, i)}: ${duration(lane.length[i])} from ${duration(lane.start[i])}`;
}

const keys = {
  "+": () => zoom(0.5),
  "=": () => zoom(0.5),
  "-": () => zoom(2),
  0: () => move(0, data.length),
  ArrowLeft: () => move(from - span / 5),
  ArrowRight: () => move(from + span / 5),
};
byId("in").onclick = keys["+"];
byId("out").onclick = keys["-"];
byId("fit").onclick = keys[0];
canvas.onkeydown = (event) => keys[event.key]?.();
canvas.onwheel = (event) => {
  if (!event.ctrlKey && !event.metaKey) return; // a plain wheel scrolls the page
  event.preventDefault();
  zoom(Math.exp(event.deltaY / 200), timeAt(event.offsetX));
};
canvas.onpointerdown = (event) => {
  dragging = timeAt(event.offsetX);
  canvas.setPointerCapture(event.pointerId);
  point(event);
};
canvas.onpointerup = canvas.onpointercancel = () => (dragging = null);
canvas.onpointermove = (event) => (dragging === null ? point(event) : move(from + dragging - timeAt(event.offsetX)));
addEventListener("resize", draw);
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", draw);
draw();
