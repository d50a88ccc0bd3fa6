// An API with no guard: node shop.js PORT. Its effects are the lines of charges.txt.
const fs = require("fs");
const http = require("http");

fs.appendFileSync("charges.txt", "");
http.createServer((request, response) => {
  request.resume().on("end", () => {
    const charge = require("crypto").randomUUID();
    fs.appendFileSync("charges.txt", charge + "\n");
    response.writeHead(201, { "Content-Type": "application/json" });
    response.end(JSON.stringify({ charge }));
  });
}).listen(process.argv[2], "127.0.0.1");
