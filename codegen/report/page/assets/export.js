// Saves the floor plan as it is shown, with a heading and its legend.

const HEADING_PIXELS = 48;
const PNG_SCALE = 2;

function standaloneView(report, plan) {
  const [viewWidth, viewHeight] = plan.size();
  const legend = byId("legend").getBoundingClientRect();
  const [width, height] = [
    Math.ceil(viewWidth),
    Math.ceil(HEADING_PIXELS + viewHeight + legend.height + 8),
  ];
  const copy = (id, attributes) =>
    shape("svg", attributes, [...byId(id).cloneNode(true).childNodes]);
  const heading = (y, size, text) =>
    shape("text", { x: 8, y, "font-size": size, fill: report.colors.ink }, text);
  const picture = shape(
    "svg",
    {
      width,
      height,
      viewBox: `0 0 ${width} ${height}`,
      "font-family": "system-ui, sans-serif",
      "font-size": 12,
    },
    shape("rect", { width, height, fill: "white" }),
    heading(20, 16, report.name),
    heading(38, 12, report.setting),
    copy("plan", { y: HEADING_PIXELS, width, height: viewHeight }),
    copy("legend", { x: 8, y: HEADING_PIXELS + viewHeight + 8, width, height: legend.height }),
  );
  return new XMLSerializer().serializeToString(picture);
}

function download(blob, name) {
  const href = URL.createObjectURL(blob);
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

function exportSvg(report, plan) {
  download(new Blob([standaloneView(report, plan)], { type: "image/svg+xml" }), "floor-plan.svg");
}

async function exportPng(report, plan) {
  const image = new Image();
  image.src = `data:image/svg+xml,${encodeURIComponent(standaloneView(report, plan))}`;
  await image.decode();
  const [width, height] = [image.width * PNG_SCALE, image.height * PNG_SCALE];
  const canvas = element("canvas", { width, height });
  canvas.getContext("2d").drawImage(image, 0, 0, width, height);
  canvas.toBlob((blob) => download(blob, "floor-plan.png"));
}
