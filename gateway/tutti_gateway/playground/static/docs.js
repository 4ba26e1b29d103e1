// Shows openapi.json as a page.
import { byId, element } from "./dom.js";

const api = await (await fetch("openapi.json")).json();

const nameOf = (schema) => schema.$ref?.split("/").pop();
const resolved = (schema) => ({ ...api.components.schemas[nameOf(schema)], ...schema });
const members = (schema) => schema.anyOf ?? schema.oneOf;
const alternatives = (schema) => members(schema)?.filter((other) => other.type !== "null");
const prose = (text = "") => text.split("`").map((piece, n) => (n % 2 ? element("code", {}, piece) : piece));
const folded = (summary, inside) => element("details", {}, element("summary", {}, ...summary), element("div", {}, ...inside));

function typeOf(schema) {
  if (schema.$ref) return nameOf(schema);
  if (schema.enum) return schema.enum.map((value) => JSON.stringify(value)).join(" | ");
  if (schema.const) return JSON.stringify(schema.const);
  if (members(schema)) return members(schema).map(typeOf).join(" | ");
  if (schema.items) return `list of ${typeOf(schema.items)}`;
  return schema.type ?? "any";
}

function fieldsOf(reference) {
  const schema = resolved(reference);
  if (schema.items) return fieldsOf(schema.items);
  const others = alternatives(schema)?.filter((other) => fieldsOf(other).length);
  if (others) return others.length === 1 ? fieldsOf(others[0]) : others.map((other) => field("", other));
  return Object.entries(schema.properties ?? {}).map(([name, x]) => field(name, x, schema.required?.includes(name)));
}

function field(name, schema, isRequired) {
  const fallback = schema.default ? `, default ${JSON.stringify(schema.default)}` : "";
  const type = element("small", {}, ` ${typeOf(schema)}${isRequired ? ", required" : fallback} `);
  const line = [element("code", {}, name), type, ...prose(schema.description)];
  const inside = fieldsOf(schema);
  return inside.length ? folded(line, inside) : element("div", { className: "field" }, ...line);
}

function body(title, { description, content = {}, headers = {} }) {
  const shapes = Object.entries(content).map(([type, media]) => field(type, media["x-event"] ?? media.schema));
  const named = Object.entries(headers).map(([name, x]) => field(`${name}:`, { ...x.schema, description: x.description }));
  return folded([element("code", {}, title), " ", ...prose(description)], [...shapes, ...named]);
}

function route(path, method, operation) {
  return element(
    "section",
    {},
    element("h2", {}, element("span", {}, method.toUpperCase()), ` ${path}`),
    element("p", {}, ...prose(operation.summary)),
    operation.requestBody && body("Request", operation.requestBody),
    ...Object.entries(operation.responses).map(([status, response]) => body(status, response)),
  );
}

byId("routes").append(
  element("p", {}, ...prose(api.info.description)),
  ...Object.entries(api.paths).flatMap(([path, methods]) => Object.entries(methods).map((x) => route(path, ...x))),
);
