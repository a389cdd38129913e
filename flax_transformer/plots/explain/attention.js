// One head's weights, and the arithmetic that made the chosen weight.
const weightColour = (weight) => `background-color: ${colour(1.3 * weight ** 0.75)}`;

function attentionView(stage, state) {
  const weights = unpack(stage.attention.weights);
  const rows = rowLabels(stage);
  const columns = stage.path.includes("cross") ? labels.source : rows;
  const query = chosenRow(stage, state);
  const head = (state.head ??= argmax(weights.map((each) => Math.max(...each[query]))));
  const key = state.key ?? argmax(weights[head][query]);
  const mask = unpack(stage.attention.mask);

  const cell = (weight, q, k) => el(`td${mask[q][k] ? "" : ".masked"}${q === query && k === key ? ".chosen" : ""}`, {
    style: weightColour(weight),
    title: percent(weight),
    onclick: () => {
      update({ query: q, key: k });
      jumpTo(".arithmetic h4");
    },
  });
  const writes = (q) => rows === labels.read && text("small", " → ", token(labels.written[q]));
  const rowName = (q) => text(q === query ? "mark" : "span", token(rows[q]), writes(q));
  const map = table(["", ...columns.map(token)], weights[head].map((row, q) => [rowName(q), ...row.map((weight, k) => cell(weight, q, k))]));
  map.classList.add("map");
  const scale = [0, 0.05, 0.25, 0.5, 1].map((weight) => text("span", el("i", { style: weightColour(weight) }), `${100 * weight}%`));
  return [
    text("div.controls",
      select("Head", weights.map((_, i) => `${i + 1}`), head, (i) => update({ head: i, key: null })),
      select("Query", rows, query, (i) => update({ query: i, key: null })),
      select("Key", columns, key, (i) => update({ key: i }))),
    text("p.hint", "Each row is a query, and shares out its attention among the keys. Choose a cell to see how its weight was made.",
      rows === labels.read && " An arrow gives the token that the row goes on to write."),
    text("p.hint.scale", "Weight", scale, mask.flat().includes(0) && text("span", text("i.masked"), "masked")),
    text("div.weights", map, text("div.arithmetic",
      text("h4", "How much ", token(rows[query]), " attends to ", token(columns[key])),
      arithmetic(stage, columns, head, query, key))),
  ];
}

function arithmetic({ tensors, attention }, columns, head, query, key) {
  const [scores, weights] = [attention.scores, attention.weights].map((tensor) => unpack(tensor)[head][query]);
  const visible = unpack(attention.mask)[query];
  const width = tensors.query.shape[1] / attention.weights.shape[0];
  const ofHead = (tensor, row) => unpack(tensor)[row].slice(head * width, (head + 1) * width);
  const [q, k] = [ofHead(tensors.query, query), ofHead(tensors.key, key)];
  const products = q.map((value, i) => value * k[i]);
  const shaded = (values, i) => el("span", { style: `background: ${colour((0.7 * values[i]) / largest(values))}` }, fixed(values[i], 2));
  const triples = products.map((_, i) => text("div", [q, k, products].map((values) => shaded(values, i))));
  const number = (name, value) => text(`b.${name}`, fixed(value, 2));
  const softmax = columns.map((label, i) =>
    [text(i === key ? "mark" : "span", token(label)), visible[i] ? fixed(scores[i], 2) : "−∞", bar(weights[i])]);
  return text("ol",
    text("li", `Multiply the query's ${width} numbers by the key's. Each box holds the two numbers and their product, rounded.`,
      text("div.vectors", triples)),
    text("li", "The products add up to ", number("dot", sum(products)), "."),
    text("li", `Divided by √${width}, that is `, number("scaled", sum(products) / Math.sqrt(width)), "."),
    attention.bias && text("li", "Add the bias for this distance, ", number("bias", unpack(attention.bias)[head][query][key]),
      ", to get ", number("score", scores[key]), "."),
    text("li", visible[key] ? "The mask lets this query see this key, so that is the score." : "The mask hides this key, so the score is −∞."),
    text("li", "Softmax divides exp(score) by its sum over the keys: the weight is ", text("b.weight", percent(weights[key])), ".",
      table(["Key", "Score", "Weight"], softmax)));
}
