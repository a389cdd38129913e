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
const TENSORS = { // each one's name in the formulas and its meaning, in the order shown
  input: ["x", "What enters this stage."],
  embeddings: ["E[token]", "Each token's row of the table."],
  "position vectors": ["P[position]", "One vector for each place."],
  norm: ["h", "The input after the norm."],
  query: ["Q", "The queries, with the heads side by side."],
  key: ["K", "The keys, with the heads side by side."],
  value: ["V", "The values, with the heads side by side."],
  hidden: ["hidden", "After the activation."],
  output: ["output", "The heads, joined and mixed."],
  contract: ["output", "Back at the model's width."],
  result: ["result", "What leaves this stage."],
  logits: ["logits", "Only the columns of the tokens that were written or preferred are shown."],
};
const stages = [{ path: "encoder.tokens" }, { path: "decoder.tokens" }, ...facts.stages];
const kindOf = (stage) => KINDS[stage.path.split(".").at(-1)] ?? [stage.path.split(".").at(-1), ""];
const stackOf = (stage) => (stage.path.startsWith("encoder") ? "Encoder" : "Decoder");
const layerOf = (stage) => +(stage.path.match(/layers_(\d+)/)?.[1] ?? -1) + 1;
const rowLabels = (stage) => (stackOf(stage) === "Encoder" ? labels.source : labels.read);
const chosenRow = (stage, { query, step }) =>
  query ?? (stackOf(stage) === "Encoder" ? argmax(facts.choices[step].gradient_norms) : step);

// The reader's head is kept. So are the query and the key, if only the layer changes.
function chooseStage(stage) {
  const sameTokens = stackOf(stage) === stackOf(state.stage) && kindOf(stage)[0] === kindOf(state.stage)[0];
  update(sameTokens ? { stage } : { stage, query: null, key: null });
  jumpTo(".panel h3");
}

function diagram(chosen) {
  const node = (stage) => button(`stage.${stage.path.split(".").at(-1)}`, stage === chosen, () => chooseStage(stage), kindOf(stage)[0]);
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
function drawArrows() {
  const arrows = document.querySelector(".diagram svg");
  const origin = arrows.getBoundingClientRect();
  const edge = (element, side) => {
    const box = element.getBoundingClientRect();
    return [box[side] - origin.x, box.y + box.height / 2 - origin.y];
  };
  const from = edge([...document.querySelectorAll(".Encoder .stage")].at(-1), "right");
  arrows.replaceChildren(...[...document.querySelectorAll(".stage.cross_attention")].map((stage) => {
    const [x, y] = edge(stage, "left");
    return svg("path", { d: `M ${from} H ${origin.width / 2} V ${y} H ${x} m -5 -4 l 5 4 l -5 4` });
  }));
}

function tensorView(name, stage, row) {
  const ofSource = stage.path.includes("cross") && /^(key|value)/.test(name);
  const [values, rows] = [unpack(stage.tensors[name]), ofSource ? labels.source : rowLabels(stage)];
  const columns = name === "logits" ? stage.columns.map((id) => names[id]) : null;
  const [width, most] = [values[0].length, largest(values.flat())];
  const [symbol, meaning] = TENSORS[name] ?? [name, ""];
  const canvas = el("canvas", { width, height: values.length, style: `height: ${16 * values.length}px`, tabIndex: 0, ariaLabel: symbol });
  const image = new ImageData(width, values.length);
  values.flat().forEach((value, i) =>
    image.data.set([...(value < 0 ? [224, 123, 0] : [37, 99, 235]), 255 * Math.abs(value / most) ** 0.75], 4 * i));
  canvas.getContext("2d").putImageData(image, 0, 0);

  const readout = el("p.hint.readout", { role: "status" });
  const clamp = (index, count) => Math.max(0, Math.min(Math.floor(index), count - 1));
  let r, c;
  const read = (row, column) => {
    [r, c] = [clamp(row, values.length), clamp(column, width)];
    readout.replaceChildren("Row ", token(rows[r]), ", column ", columns ? token(columns[c]) : c, `: ${fixed(values[r][c])}`);
  };
  canvas.onpointermove = canvas.onpointerdown = ({ offsetX, offsetY }) => read(offsetY / 16, (offsetX / canvas.clientWidth) * width);
  canvas.onkeydown = (event) => {
    const move = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
    if (!move) return;
    event.preventDefault();
    read(r + move[0], c + move[1]);
  };
  read(ofSource ? 0 : row, 0);
  const heading = columns && [text("span"), text("div.column-names", columns.map(token))];
  return text("div.tensor",
    text("h4", symbol, text("small", ` [${values.length}, ${columns ? stage.vocabulary : width}], within ±${fixed(most, 1)}`)),
    text("p.hint", meaning),
    text("div.heat", heading, text("div.row-names", rows.map(token)), canvas), readout);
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
  const shown = Object.keys({ ...TENSORS, ...stage.tensors }).filter((name) => name in stage.tensors);
  return [
    text("p.formula", stage.formula.join("\n")),
    text("p.hint", stage.terms.join(" ")),
    twinView(stage),
    stage.attention ? attentionView(stage, state) : [],
    text("h3", "Its tensors"),
    text("p.hint", "A row is a token. Blue is positive and orange negative. Point at a cell, or use the arrow keys, to read its number.",
      facts.halved && " To keep this page small, the tensors are rounded to half precision."),
    text("div.tensors", shown.map((name) => tensorView(name, stage, chosenRow(stage, state)))),
    text("h3", "The lines of code that ran"),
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
