// Fits kernels' names into their rectangles, at the present zoom.

const LABEL_SIZES = { least: 9, usual: 11, most: 16 };
const LABEL_INSET = 3;

const ruler = document.createElement("canvas").getContext("2d");

function textWidth(text, size) {
  ruler.font = "100px system-ui, sans-serif";
  return (ruler.measureText(text).width * size) / 100;
}

/** The text, or as much of both its ends as fits. */
function endsThatFit(text, size, length) {
  if (textWidth(text, size) <= length) return text;
  const letters = [...text];
  for (let kept = Math.min(letters.length - 1, Math.ceil((3 * length) / size)); kept >= 4; kept--) {
    const [head, tail] = [letters.slice(0, Math.ceil(kept / 2)), letters.slice(-(kept >> 1))];
    const short = `${head.join("")}…${tail.join("")}`;
    if (textWidth(short, size) <= length) return short;
  }
  return "";
}

/** The longest form of a name that fits, level or turned; or else the ends of the shortest. */
function fitLabel(forms, width, height) {
  const ways = [
    { turned: false, length: width - 2 * LABEL_INSET, room: height - LABEL_INSET },
    { turned: true, length: height - 2 * LABEL_INSET, room: width - LABEL_INSET },
  ];
  const most = clamp(Math.min(width, height) / 10, LABEL_SIZES.usual, LABEL_SIZES.most);
  for (const way of ways) {
    for (const text of forms) {
      const size = Math.min(most, way.room, way.length / textWidth(text, 1));
      if (size >= LABEL_SIZES.least) return { text, size, ...way };
    }
  }
  const [way, size] = [ways[Number(height > width)], LABEL_SIZES.least];
  return {
    text: way.room >= size ? endsThatFit(forms.at(-1), size, way.length) : "",
    size,
    ...way,
  };
}

/** In the top left corner of the part of the kernel that is in view, clear of most routes. */
function kernelLabel(plan, kernel, viewWidth, viewHeight) {
  const [west, north] = plan.toPixel(kernel.x, kernel.y).map((pixel) => Math.max(pixel, 0));
  const [east, south] = plan.toPixel(kernel.x + kernel.width, kernel.y + kernel.height);
  const [width, height] = [Math.min(east, viewWidth) - west, Math.min(south, viewHeight) - north];
  if (Math.min(width, height) <= LABEL_SIZES.least) return null;
  const { text, size, room, length, turned } = fitLabel(kernel.names, width, height);
  const [fill, ink, note] = plan.overlay.paints[kernel.index];
  const noted = note && room > 2.3 * size && textWidth(note, size) < length;
  const lines = text ? [text, ...(noted ? [note] : [])] : [];
  const halo = {
    stroke: fill === "none" ? "white" : fill,
    "stroke-width": 2,
    "paint-order": "stroke",
  };
  const place = {
    transform: `translate(${west + LABEL_INSET} ${north + LABEL_INSET}) rotate(${turned ? -90 : 0})`,
    "text-anchor": turned ? "end" : "start",
  };
  const line = (words, i) =>
    shape("text", { y: size * (1.15 * i + 0.8), "font-size": size }, words);
  return shape("g", { ...place, ...halo, fill: ink, "stroke-linejoin": "round" }, lines.map(line));
}
