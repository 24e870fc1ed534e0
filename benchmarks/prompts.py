"""Prompts for benchmarks/speculation.py. A model wrote them."""

CHATS = [
    "Why is the sky blue at noon but red at sunset?",
    "Give me advice for my first week at a new job.",
    "Write a short story about a lighthouse keeper who finds a map.",
    "What is the difference between a process and a thread?",
    "Plan a three-day trip to Lisbon for someone who likes food and history.",
    "How does compound interest work? Give an example.",
    "Write a Python function that merges two sorted lists, and explain it.",
    "What were the main causes of the French Revolution?",
    "I can't sleep at night. What could I change?",
    "Write a polite email to my landlord about a broken heater.",
    "How do vaccines train the immune system?",
    "Suggest a simple dinner that I can cook with rice, eggs and spinach.",
    "Should I learn the piano or the guitar as an adult?",
    "Explain what a database index is to a new programmer.",
    "Write a poem about the first snow of the year.",
]

_PYTHON = """def summarize(orders):
    totals = {}
    for order in orders:
        if order["status"] == "cancelled":
            continue
        name = order["customer"]
        amount = order["price"] * order["quantity"]
        totals[name] = totals.get(name, 0) + amount
    best = max(totals, key=totals.get)
    print("Customers:", len(totals))
    print("Best customer:", best, totals[best])
    return totals"""

_CLASS = """class Account:
    def __init__(self, owner, balance):
        self.owner = owner
        self.balance = balance

    def deposit(self, amount):
        self.balance += amount
        return self.balance

    def withdraw(self, amount):
        if amount > self.balance:
            raise ValueError("not enough money")
        self.balance -= amount
        return self.balance"""

_SCRIPT = """function renderList(items, container) {
  var list = document.createElement("ul");
  for (var i = 0; i < items.length; i++) {
    var entry = document.createElement("li");
    var label = items[i].title + " (" + items[i].count + ")";
    entry.textContent = label;
    entry.className = items[i].done ? "done" : "open";
    list.appendChild(entry);
  }
  container.replaceChildren(list);
}"""

_CONFIG = """{
  "name": "inventory",
  "version": "2.4.1",
  "server": {"host": "localhost", "port": 8080, "workers": 4},
  "database": {"engine": "postgres", "pool_size": 10, "timeout": 30},
  "logging": {"level": "debug", "file": "inventory.log"},
  "features": ["search", "export", "alerts"]
}"""

_QUERY = """SELECT c.name, c.city, COUNT(o.id) AS order_count, SUM(o.total) AS revenue
FROM customers c
JOIN orders o ON o.customer_id = c.id
WHERE o.created_at >= '2021-01-01' AND o.status = 'shipped'
GROUP BY c.name, c.city
HAVING SUM(o.total) > 500
ORDER BY revenue DESC
LIMIT 20;"""

_TYPOS = (
    "The commitee met on Tuesday to discuss the new libary. Most members agreed that the old building is "
    "too small, and that the roof will need repairs before winter. The architect presented two plans. The "
    "first keeps the front wall and adds a second floor, wich would cost less. The second replaces the "
    "whole building and includes a garden. A desicion is expected next month, after residents have had "
    "there say at a public meeting."
)

_STORY = (
    "Mara left the village before dawn, with a loaf of bread and her father's compass. The road climbed "
    "through pine woods, and by noon Mara could see the river far below. At the pass she met a shepherd, "
    "who warned her that the bridge had fallen in the spring floods. Mara thanked him, turned north along "
    "the ridge, and reached the ferry just as the last boat was leaving."
)

_NOTICE = (
    "Visitors must sign in at the front desk and wear a badge at all times. Photography is not allowed in "
    "the workshops. In case of fire, leave by the nearest marked exit and gather in the east car park, "
    "where a warden will check the list. Children under twelve must stay with an adult. Lost property is "
    "kept for thirty days, and is then given to a local charity."
)

_C = """int count_words(const char *text) {
    int words = 0;
    int inside = 0;
    for (const char *p = text; *p; p++) {
        if (*p == ' ' || *p == '\\n') {
            inside = 0;
        } else if (!inside) {
            inside = 1;
            words++;
        }
    }
    return words;
}"""

_STEPS = """1. Heat the oven to 200 degrees and oil a large tray.
2. Cut the pumpkin into cubes and toss them with salt and thyme.
3. Roast for 25 minutes, turning once, until the edges are brown.
4. Meanwhile, soften an onion in butter over a low flame.
5. Add the pumpkin and a litre of stock, and simmer for 10 minutes.
6. Blend until smooth, then stir in the cream."""

# Each is an instruction and its text. The last three quote the text. The others ask for a change, which a small
# model doesn't always make, so the benchmark counts the answers that differ.
EDITS = [
    ("Rename the variable `totals` to `sums` in this code. Reply with the whole function.", _PYTHON),
    ("Add type hints to this class. Reply with the whole class.", _CLASS),
    ("Replace every `var` with `let` in this code. Reply with the whole function.", _SCRIPT),
    ("Change the port to 9090 and the logging level to info. Reply with the whole JSON.", _CONFIG),
    ("Change this query to return 50 rows, from 2023 on. Reply with the whole query.", _QUERY),
    ("Fix the spelling mistakes in this text. Reply with the corrected text.", _TYPOS),
    ("Rewrite this text with the name Mara changed to Elena, and nothing else changed.", _STORY),
    ("Rename this function to `tally`, and its parameter to `line`. Reply with the whole function.", _C),
    ("Add a docstring to each method of this class. Reply with the whole class.", _CLASS),
    ("Rewrite this recipe for carrots instead of pumpkin.", _STEPS),
    ("Add a comment to each line of this function. Reply with the whole function.", _SCRIPT),
    ("Repeat this notice word for word.", _NOTICE),
    ("Copy this code exactly, in a Markdown code block.", _C),
    ("Quote all the steps of this recipe exactly as they are written.", _STEPS),
]
