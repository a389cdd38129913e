// The diagram of the model, and the chosen stage: its formula, its tensors and its code.
const KINDS = {
  tokens: ["Tokens", "The tokenizer cuts the text into pieces, and gives each its number in the vocabulary."],
  positions: ["Embeddings", "Each token picks a row of a learned table. A vector for its place in the sentence is added, unless the positions are rotary or relative and act in attention."],
  self_attention: ["Self-attention", "Each token gathers from the tokens of its own sentence. In the decoder, it sees none that come after it."],
  cross_attention: ["Cross-attention", "The queries come from the translation, and the keys and values from the encoder's output. This is the only way in which the source reaches the translation."],
  feed_forward: ["Feed-forward", "Each token passes alone through a small network."],
  norm: ["Final norm", "The stack's output is brought to a standard size."],
  logits: ["Logits", "Each vector is scored against every row of the output table E, and softmax turns the scores into probabilities."],
};
const TENSORS = { // in the order in which they are shown
  input: "x, as it enters this stage",
  embeddings: "E[token]: each token's row of the table",
  "position vectors": "P: one vector for each place",
  norm: "norm(x)",
  query: "Q as it is multiplied, with the heads side by side",
  key: "K as it is multiplied, with the heads side by side",
  value: "V, with the heads side by side",
  output: "weights·V, with the heads joined and mixed",
  hidden: "after the activation",
  contract: "back at the model's width",
  result: "what leaves this stage",
  logits: "only the columns of the tokens that were written or preferred, in that order",
};
const stages = [{ path: "encoder.tokens" }, { path: "decoder.tokens" }, ...facts.stages];
const kindOf = (stage) => KINDS[stage.path.split(".").at(-1)] ?? [stage.path.split(".").at(-1), ""];
const stackOf = (stage) => (stage.path.startsWith("encoder") ? "Encoder" : "Decoder");
const layerOf = (stage) => +(stage.path.match(/layers_(\d+)/)?.[1] ?? -1) + 1;
const rowLabels = (stage) => (stackOf(stage) === "Encoder" ? labels.source : labels.read);
const chosenRow = (stage, { query, step }) =>
  query ?? (stackOf(stage) === "Encoder" ? argmax(facts.choices[step].slopes) : step);

function diagram(chosen) {
  const node = (stage) => button(`stage.${stage.path.split(".").at(-1)}`, stage === chosen, () => {
    update({ stage, head: null, query: null, key: null });
    reveal(".panel h3");
  }, kindOf(stage)[0]);
  const column = (stack) => {
    const members = stages.filter((stage) => stackOf(stage) === stack);
    const blocks = members.map((stage) => {
      const layer = members.filter((other) => layerOf(other) === layerOf(stage));
      if (!layerOf(stage)) return node(stage);
      return stage === layer[0] && text("div.layer", text("small", `Layer ${layerOf(stage)}`), layer.map(node));
    });
    return text(`div.stack.${stack}`, text("h4", stack), blocks);
  };
  return text("nav.diagram", column("Encoder"), column("Decoder"), svg("svg", {}));
}

// Arrows from the encoder's output to each cross-attention, wherever the layout has put them.
function wire() {
  const wires = document.querySelector(".diagram svg");
  const origin = wires.getBoundingClientRect();
  const edge = (element, side) => {
    const box = element.getBoundingClientRect();
    return [box[side] - origin.x, box.y + box.height / 2 - origin.y];
  };
  const from = edge([...document.querySelectorAll(".Encoder .stage")].at(-1), "right");
  wires.replaceChildren(...[...document.querySelectorAll(".stage.cross_attention")].map((stage) => {
    const [x, y] = edge(stage, "left");
    return svg("path", { d: `M ${from} H ${origin.width / 2} V ${y} H ${x} m -5 -4 l 5 4 l -5 4` });
  }));
}

function tensorView(name, stage, row) {
  const ofSource = stage.path.includes("cross") && /^(key|value)/.test(name);
  const [values, rows] = [unpack(stage.tensors[name]), ofSource ? labels.source : rowLabels(stage)];
  const columns = name === "logits" && stage.columns;
  const [width, most] = [values[0].length, largest(values.flat())];
  const canvas = el("canvas", { width, height: values.length, style: `height: ${16 * values.length}px` });
  const image = new ImageData(width, values.length);
  values.flat().forEach((value, i) =>
    image.data.set([...(value < 0 ? [224, 123, 0] : [37, 99, 235]), 255 * Math.abs(value / most) ** 0.75], 4 * i));
  canvas.getContext("2d").putImageData(image, 0, 0);

  const readout = text("p.hint.readout");
  const read = (r, c) => readout.replaceChildren(token(rows[r]), ", from column ", columns ? token(names[columns[c]]) : c, ": ",
    values[r].slice(c, c + 4).map((value) => fixed(value)).join(", "), c + 4 < width ? " …" : "");
  const index = (share, count) => Math.max(0, Math.min(Math.floor(share * count), count - 1));
  canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) =>
    read(index(offsetY / canvas.clientHeight, values.length), index(offsetX / canvas.clientWidth, width));
  read(ofSource ? 0 : row, 0);
  return text("div.tensor",
    text("h4", name, text("small", ` [${values.length}, ${columns ? stage.vocabulary : width}], within ±${fixed(most, 1)}`)),
    text("p.hint", TENSORS[name]),
    text("div.heat", text("div", rows.map(token)), canvas), readout);
}

function twinView({ error }) {
  if (facts.no_twin) return text("p.hint.twin", `This stage is not compared: ${facts.no_twin}`);
  const close = error !== null && error < 1e-3;
  return text(close ? "p.twin.agrees" : "p.twin.differs", close ? "✓ PyTorch agrees" : "✗ PyTorch differs",
    error !== null && `: the largest difference is ${error.toExponential(1)} of a tensor's largest value.`);
}

function stageDetails(stage, state) {
  if (!stage.tensors) {
    const ids = facts.ids[stackOf(stage) === "Encoder" ? "source" : "read"];
    return table(["Position", "Token", "Id"], rowLabels(stage).map((label, i) => [i, token(label), ids[i]]));
  }
  const lines = (code) => code.split("\n").map((line) => text("span", line));
  const side = (code, name) => text("div", text("small", name), text("pre", lines(code[name] || "This model has no such part.")));
  const place = (name) => Object.keys(TENSORS).indexOf(name);
  const isResult = (name) => name === "norm" && stage.tensors.norm.index === stage.tensors.result.index;
  const shown = Object.keys(stage.tensors).filter((name) => !isResult(name)).sort((a, b) => place(a) - place(b));
  return [
    text("p.formula", stage.formula.join("\n")),
    twinView(stage),
    stage.attention ? attentionView(stage, state) : [],
    text("h3", "Its tensors"),
    text("p.hint", "A row is a token. Blue is positive and orange negative. Point at a cell to read its numbers.",
      facts.halved && " To keep this page small, the tensors are rounded to half precision."),
    text("div.tensors", shown.map((name) => tensorView(name, stage, chosenRow(stage, state)))),
    text("h3", "Its code"),
    text("p.hint", "These are the lines that ran.", stage.attention && " Two “if”s of the Flax attention swap in a faster form of the same numbers."),
    stage.code.map((code, i) =>
      el("details", { open: !i }, text("summary", code.title), text("div.two.code", side(code, "Flax"), side(code, "PyTorch")))),
  ];
}

function modelView(state) {
  const { stage } = state;
  const [title, story] = kindOf(stage);
  const place = stackOf(stage) + (layerOf(stage) ? `, layer ${layerOf(stage)}` : "");
  return [
    text("h2", "Inside the model"),
    text("p.answer", "The source flows down the encoder, whose output every cross-attention reads. The translation so far flows down the decoder. ",
      "Choose any stage; it opens at the row that matters for ",
      token(labels.written[state.step]), "."),
    text("div.inside", diagram(stage), text("div.panel", text("h3", `${place}: ${title}`), text("p", story), stageDetails(stage, state))),
  ];
}
