// What task.py says, for the scripts in JavaScript.
const FACT = "The vault opens with ZK-4471-quartz.";

exports.MODEL = "gpt-5.5";
exports.INSTRUCTIONS = "You read long books.";
exports.TURNS = ["Read the next pages.", "Read the next pages, to the end."];
exports.readPage = ({ number }) => `page ${number} `.repeat(200) + (number === 1 ? FACT : "");
