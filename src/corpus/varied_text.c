/* All of this text was written for ingot by a language model. */
#include "corpus/varied_text.h"

#include "base/util.h"

static const varied_document prose[] = {
    {{"The kettle had boiled twice before Marta noticed that she had never put out the cups. \"You're not "
      "listening,\" her brother said. He was standing by the window with his coat still on, as if he might "
      "leave at any moment, and the snow on his shoulders had begun to melt.\n\n"
      "\"I am. You want to sell the orchard.\"\n\n"
      "\"I want to talk about it. That isn't the same thing.\"\n\n"
      "She thought of their father on the ladder, eighty-one years old, refusing to come down. Outside, a "
      "van slowed at the gate and then drove on."}},
    {{"Shares of the regional airline fell 7.4% on Wednesday after it cut its forecast for the year, blaming "
      "fuel prices and a shortage of pilots. The company now expects revenue of $2.1 billion to $2.3 "
      "billion, down from $2.6 billion. \"We were too optimistic about the summer,\" its chief executive "
      "told analysts. Unions said that they had warned of the problem in March, and called for talks before "
      "any routes are closed."}},
    {{"Mitochondria are enclosed by two membranes. The inner one is folded into cristae, which carry the "
      "protein complexes of the electron transport chain. As electrons pass from NADH to oxygen, protons are "
      "pumped into the intermembrane space, and their return through ATP synthase drives the phosphorylation "
      "of ADP. In patients with inherited defects of complex I, lactate accumulates in the blood, and the "
      "tissues with the highest demand, such as muscle and the optic nerve, are affected first."}},
    {{"12.3 Termination. Either party may terminate this Agreement by giving thirty (30) days' written "
      "notice if the other commits a material breach and fails to remedy it within that period. Upon "
      "termination, the Supplier shall promptly return all Confidential Information, and any fees accrued "
      "before the Effective Date of termination shall remain payable. NOTHING IN THIS SECTION LIMITS "
      "LIABILITY FOR FRAUD OR GROSS NEGLIGENCE."}},
    {{"ok so update on the bike situation lol. took it to the shop and the guy says the whole rear wheel is "
      "shot?\? like 140 bucks 😭 honestly idk if it's even worth it, I only paid 200 for the thing. has "
      "anyone tried truing a wheel at home or is that a terrible idea\n\n"
      "EDIT: thanks everyone!! borrowed a spoke key from my neighbor and it's *mostly* straight now 🎉"}},
    {{"By the end of the thirteenth century the town had outgrown its walls. Wool came down the river from "
      "the abbeys in the hills, and was sold each September to merchants from Flanders and Lucca, who paid "
      "in advance for as many as five years' clip. When disease struck the flocks in 1279, several houses "
      "could not deliver, and the Crown took over their debts. Historians disagree about how far the decline "
      "that followed was caused by this, and how far by the silting of the harbour."}},
};

static const varied_document held_out_prose[] = {
    {{"Nobody had told Idris that the ferry did not run on Sundays. He read the notice twice, set down his "
      "suitcase, and looked across the water at the island, where a single window was already lit. An old "
      "woman mending a net watched him for a while. \"You'll be the new teacher,\" she said at last. \"The "
      "one before you swam.\" He laughed, and then saw that she had not meant it as a joke. Behind the sheds "
      "a dog began to bark, and somebody shouted at it in a language he had never heard."}},
    {{"A glacier moves in two ways. Under its own weight the ice deforms, so that the surface travels faster "
      "than the layers beneath, and where meltwater reaches the bed the whole mass can slide. Measurements "
      "on Alpine glaciers show that sliding peaks in early summer, before channels have opened to drain the "
      "water away. Later in the season the pressure drops and the ice slows, although far more of it is "
      "melting. Models that ignore this tend to overestimate the loss in warm years."}},
    {{"The council voted eight to five on Monday night to close two of the city's branch libraries, despite "
      "a petition signed by more than four thousand residents. The mayor said that the decision would save "
      "about 600,000 a year and had been the hardest of her term. Opponents pointed out that both branches "
      "serve neighbourhoods where one household in five has no internet connection. A mobile service is to "
      "begin in April, though its timetable has not been published."}},
    {{"I wanted to love this tent. It goes up in five minutes, weighs next to nothing, and survived a "
      "properly windy night on the coast without a single bent pole. But the condensation is awful. Even "
      "with both vents open I woke up with a damp sleeping bag three mornings out of four, and the zip on "
      "the inner door snags every time. Customer service were friendly and sent a spare groundsheet, which "
      "was nice, if beside the point. Fine for summer weekends; look elsewhere for anything longer."}},
    {{"To call an action free, on this view, is not to say that it had no cause, but that it flowed from "
      "desires which the agent would endorse on reflection. The difficulty is that the reflection has causes "
      "too. If a person's standards were themselves instilled by manipulation, we hesitate to hold her "
      "responsible, and yet it is hard to say what distinguishes such a history from an ordinary "
      "upbringing."}},
};

static const varied_document code[] = {
    {{"from __future__ import annotations\n\n"
      "import asyncio\n"
      "from dataclasses import dataclass, field\n\n\n"
      "@dataclass\n"
      "class Job:\n"
      "    url: str\n"
      "    attempts: int = 0\n"
      "    errors: list[str] = field(default_factory=list)\n\n\n"
      "async def worker(queue: asyncio.Queue[Job], session, limit: int = 3) -> None:\n"
      "    \"\"\"Fetch each job's page, and requeue the ones that fail.\"\"\"\n"
      "    while True:\n"
      "        job = await queue.get()\n"
      "        try:\n"
      "            async with session.get(job.url, timeout=10) as response:\n"
      "                response.raise_for_status()\n"
      "                print(f\"{job.url}: {len(await response.read()):,} bytes\")\n"
      "        except (OSError, asyncio.TimeoutError) as exc:\n"
      "            job.attempts += 1\n"
      "            job.errors.append(repr(exc))\n"
      "            if job.attempts < limit:\n"
      "                await queue.put(job)\n"
      "        finally:\n"
      "            queue.task_done()\n"}},
    {{"static int ring_push(struct ring *r, const uint8_t *src, size_t len)\n"
      "{\n"
      "\tif (len > r->cap - r->used)\n"
      "\t\treturn -ENOSPC;\n\n"
      "\t/* The copy may wrap around the end. */\n"
      "\tsize_t tail = (r->head + r->used) & (r->cap - 1);\n"
      "\tsize_t first = len < r->cap - tail ? len : r->cap - tail;\n"
      "\tmemcpy(r->buf + tail, src, first);\n"
      "\tmemcpy(r->buf, src + first, len - first);\n"
      "\tr->used += len;\n"
      "#ifdef DEBUG\n"
      "\tfprintf(stderr, \"push %zu at 0x%04zx\\n\", len, tail);\n"
      "#endif\n"
      "\treturn 0;\n"
      "}\n"}},
    {{"export function SearchBox({ onSelect }: Props) {\n"
      "  const [query, setQuery] = useState(\"\");\n"
      "  const [items, setItems] = useState<Item[]>([]);\n\n"
      "  useEffect(() => {\n"
      "    const controller = new AbortController();\n"
      "    fetch(`/api/items?q=${encodeURIComponent(query)}`, { signal: controller.signal })\n"
      "      .then((res) => res.json())\n"
      "      .then(setItems)\n"
      "      .catch(() => {});\n"
      "    return () => controller.abort();\n"
      "  }, [query]);\n\n"
      "  return (\n"
      "    <div className=\"flex flex-col gap-2\">\n"
      "      <input value={query} onChange={(e) => setQuery(e.target.value)} />\n"
      "      {items.map((item) => (\n"
      "        <button key={item.id} onClick={() => onSelect(item)}>{item.label}</button>\n"
      "      ))}\n"
      "    </div>\n"
      "  );\n"
      "}\n"}},
    {{"class Grid:\n"
      "    def __init__(self, rows, walls=None):\n"
      "        self.rows = [list(row) for row in rows]\n"
      "        self.walls = set(walls or \"#\")\n\n"
      "    def _neighbours(self, x, y):\n"
      "        for dx, dy in ((1, 0), (-1, 0), (0, 1), (0, -1)):\n"
      "            if 0 <= y + dy < len(self.rows) and 0 <= x + dx < len(self.rows[0]):\n"
      "                yield x + dx, y + dy\n\n"
      "    def distance(self, start, goal):\n"
      "        \"\"\"distance(start : tuple, goal : tuple) -> int\n\n"
      "        Return the length of the shortest path, or raise ValueError\n"
      "        if 'goal' cannot be reached.\n"
      "        \"\"\"\n"
      "        # Breadth-first, so the first visit to a cell is the shortest.\n"
      "        seen, pending = {start: 0}, collections.deque([start])\n"
      "        while pending:\n"
      "            cell = pending.popleft()\n"
      "            if cell == goal:\n"
      "                return seen[cell]\n"
      "            for x, y in self._neighbours(*cell):\n"
      "                if (x, y) not in seen and self.rows[y][x] not in self.walls:\n"
      "                    seen[x, y] = seen[cell] + 1\n"
      "                    pending.append((x, y))\n"
      "        raise ValueError(\"no path from %r to %r\" % (start, goal))\n"}},
    {{"#!/usr/bin/env bash\n"
      "set -euo pipefail\n\n"
      "dest=\"${1:?usage: $0 DEST}\"\n"
      "for dir in /etc /var/lib/app; do\n"
      "  name=$(basename \"$dir\")-$(date +%F).tar.gz\n"
      "  tar -czf \"$dest/$name\" \"$dir\" 2>/dev/null || echo \"skipped $dir\" >&2\n"
      "done\n"
      "find \"$dest\" -name '*.tar.gz' -mtime +14 -print0 | xargs -0 -r rm --\n"
      "df -h \"$dest\" | awk 'NR == 2 { print $4 \" free\" }'\n"}},
    {{"impl FromStr for Version {\n"
      "    type Err = ParseError;\n\n"
      "    /// Parses \"1.2.3\", with an optional leading `v`.\n"
      "    fn from_str(s: &str) -> Result<Self, Self::Err> {\n"
      "        let parts = s\n"
      "            .trim_start_matches('v')\n"
      "            .split('.')\n"
      "            .map(|p| p.parse::<u32>().map_err(|_| ParseError::Digit(p.to_owned())))\n"
      "            .collect::<Result<Vec<_>, _>>()?;\n"
      "        match parts[..] {\n"
      "            [major, minor, patch] => Ok(Self { major, minor, patch }),\n"
      "            _ => Err(ParseError::Length(parts.len())),\n"
      "        }\n"
      "    }\n"
      "}\n"}},
    {{"WITH recent AS (\n"
      "    SELECT o.customer_id, SUM(l.quantity * l.unit_price) AS total\n"
      "    FROM orders o\n"
      "    JOIN order_lines l ON l.order_id = o.id\n"
      "    WHERE o.created_at >= DATE '2023-01-01' AND o.status <> 'cancelled'\n"
      "    GROUP BY o.customer_id\n"
      ")\n"
      "SELECT c.name, r.total, RANK() OVER (PARTITION BY c.region ORDER BY r.total DESC) AS place\n"
      "FROM recent r\n"
      "LEFT JOIN customers c ON c.id = r.customer_id\n"
      "LIMIT 50;\n"}},
    {{"@Service\n"
      "public class InvoiceService {\n"
      "    private final InvoiceRepository repository;\n\n"
      "    /**\n"
      "     * Marks an invoice as paid.\n"
      "     *\n"
      "     * @param id the invoice's identifier\n"
      "     * @throws IllegalStateException if it was paid already\n"
      "     */\n"
      "    @Transactional\n"
      "    public Invoice markPaid(long id) {\n"
      "        Invoice invoice = repository.findById(id).orElseThrow(() -> new NotFoundException(\"invoice "
      "\" + id));\n"
      "        if (invoice.getPaidAt() != null) {\n"
      "            throw new IllegalStateException(\"already paid\");\n"
      "        }\n"
      "        invoice.setPaidAt(Instant.now());\n"
      "        return repository.save(invoice);\n"
      "    }\n"
      "}\n"}},
    {{"services:\n"
      "  db:\n"
      "    image: postgres:16-alpine\n"
      "    environment:\n"
      "      POSTGRES_DB: shop\n"
      "    volumes:\n"
      "      - ./data:/var/lib/postgresql/data\n"
      "  web:\n"
      "    build: .\n"
      "    ports: [\"8000:8000\"]\n\n"
      "$ docker compose up\n"
      "web-1  | 2024-03-18 09:41:07,215 ERROR [main] could not start\n"
      "web-1  | Traceback (most recent call last):\n"
      "web-1  |   File \"/app/server.py\", line 42, in <module>\n"
      "web-1  | KeyError: 'DATABASE_URL'\n"
      "web-1 exited with code 1\n"}},
    {{"func (s *Store) Get(ctx context.Context, key string) ([]byte, error) {\n"
      "\ts.mu.RLock()\n"
      "\tentry, ok := s.items[key]\n"
      "\ts.mu.RUnlock()\n"
      "\tif ok && time.Since(entry.added) < s.ttl {\n"
      "\t\treturn entry.value, nil\n"
      "\t}\n"
      "\tvalue, err := s.load(ctx, key)\n"
      "\tif err != nil {\n"
      "\t\treturn nil, fmt.Errorf(\"loading %q: %w\", key, err)\n"
      "\t}\n"
      "\ts.mu.Lock()\n"
      "\tdefer s.mu.Unlock()\n"
      "\ts.items[key] = item{value: value, added: time.Now()}\n"
      "\treturn value, nil\n"
      "}\n"}},
    {{"<section id=\"pricing\">\n"
      "  <style>\n"
      "    .card { display: grid; padding: 1.5rem; border: 1px solid #d0d7de; }\n"
      "    @media (max-width: 600px) { .card h2 { font-size: 18px; } }\n"
      "  </style>\n"
      "  <form class=\"card\" action=\"/subscribe\" method=\"post\">\n"
      "    <h2>Monthly &mdash; &euro;9</h2>\n"
      "    <label for=\"mail\">Email</label>\n"
      "    <input id=\"mail\" type=\"email\" name=\"mail\" required>\n"
      "  </form>\n"
      "</section>\n"}},
    {{"diff --git a/src/matrix.hpp b/src/matrix.hpp\n"
      "--- a/src/matrix.hpp\n"
      "+++ b/src/matrix.hpp\n"
      "@@ -18,7 +18,9 @@ template <typename T>\n"
      " std::vector<T> Matrix<T>::column(std::size_t j) const {\n"
      "-    std::vector<T> out;\n"
      "-    for (int i = 0; i <= rows_; ++i)\n"
      "+    assert(j < cols_);\n"
      "+    std::vector<T> out;\n"
      "+    out.reserve(rows_);\n"
      "+    for (std::size_t i = 0; i < rows_; ++i)\n"
      "         out.push_back(data_[i * cols_ + j]);\n"
      "     return out;\n"
      " }\n"}},
};

static const varied_document held_out_code[] = {
    {{"def read_settings(path, defaults=None):\n"
      "    \"\"\"Parse KEY=VALUE lines into a dict, ignoring comments.\"\"\"\n"
      "    settings = dict(defaults or {})\n"
      "    with open(path, encoding=\"utf-8\") as handle:\n"
      "        for number, line in enumerate(handle, 1):\n"
      "            line = line.split(\"#\", 1)[0].strip()\n"
      "            if not line:\n"
      "                continue\n"
      "            key, sep, value = line.partition(\"=\")\n"
      "            if not sep:\n"
      "                raise SyntaxError(f\"{path}:{number}: expected '='\")\n"
      "            settings[key.strip().lower()] = value.strip()\n"
      "    return settings\n"}},
    {{"class Emitter {\n"
      "  #handlers = new Map();\n\n"
      "  on(name, fn) {\n"
      "    if (!this.#handlers.has(name)) this.#handlers.set(name, new Set());\n"
      "    this.#handlers.get(name).add(fn);\n"
      "    return () => this.#handlers.get(name)?.delete(fn);\n"
      "  }\n\n"
      "  emit(name, ...args) {\n"
      "    for (const fn of this.#handlers.get(name) ?\? []) {\n"
      "      try {\n"
      "        fn(...args);\n"
      "      } catch (error) {\n"
      "        console.error(\"handler failed\", name, error);\n"
      "      }\n"
      "    }\n"
      "  }\n"
      "}\n"}},
    {{"/* Removes every node that holds `value`, and returns how many there were. */\n"
      "int list_remove(node **head, int value) {\n"
      "    int removed = 0;\n"
      "    for (node **link = head; *link != NULL;) {\n"
      "        node *current = *link;\n"
      "        if (current->value == value) {\n"
      "            *link = current->next;\n"
      "            free(current);\n"
      "            removed++;\n"
      "        } else {\n"
      "            link = &current->next;\n"
      "        }\n"
      "    }\n"
      "    return removed;\n"
      "}\n"}},
    {{"public async Task<IActionResult> Upload(IFormFile file, CancellationToken token)\n"
      "{\n"
      "    if (file is null || file.Length == 0)\n"
      "        return BadRequest(new { error = \"The file is empty.\" });\n\n"
      "    var name = $\"{Guid.NewGuid():N}{Path.GetExtension(file.FileName)}\";\n"
      "    await using var stream = System.IO.File.Create(Path.Combine(_options.Folder, name));\n"
      "    await file.CopyToAsync(stream, token);\n"
      "    _logger.LogInformation(\"Stored {Name} ({Bytes} bytes)\", name, file.Length);\n"
      "    return Created($\"/files/{name}\", null);\n"
      "}\n"}},
};

static const varied_document chat[] = {
    {{"I have a job interview tomorrow and I'm really nervous. Any tips?",
      "That's completely normal, and a little nervousness can even help. Here are a few things you can do "
      "tonight:\n\n"
      "1. **Prepare three stories.** Pick a success, a mistake you learned from, and a disagreement you "
      "resolved.\n"
      "2. **Research the company.** Know what they sell and who their customers are.\n"
      "3. **Plan the morning.** Lay out your clothes and check the route.\n\n"
      "Would you like to practice a few questions together?",
      "Yes please, ask me one.",
      "Great! Tell me about a time when you had to meet a tight deadline. What did you do, and how did it "
      "turn out?"}},
    {{"What's the difference between a Roth IRA and a traditional one? Keep it short.",
      "The main difference is **when you pay tax**.\n\n"
      "| | Traditional | Roth |\n"
      "|---|---|---|\n"
      "| Contributions | Often deductible | After tax |\n"
      "| Withdrawals in retirement | Taxed as income | Tax-free |\n\n"
      "In general, a Roth makes sense if you expect a higher tax rate later. However, the rules depend on "
      "your income, so it's worth checking with a financial advisor."}},
    {{"Why does my loop print 3 three times?\n\n"
      "```js\n"
      "for (var i = 0; i < 3; i++) setTimeout(() => console.log(i));\n"
      "```",
      "Because `var` is scoped to the function, all three callbacks share one variable, and they run after "
      "the loop has finished. Use `let` instead:\n\n"
      "```js\n"
      "for (let i = 0; i < 3; i++) setTimeout(() => console.log(i));\n"
      "```\n\n"
      "This creates a new binding for each iteration, so the output is `0`, `1`, `2`."}},
    {{"How can cities reduce traffic congestion?",
      "There are several strategies that cities can use, and they tend to work best in combination:\n\n"
      "### Manage demand\n"
      "- Congestion pricing: Charging drivers at peak hours encourages them to travel at other times.\n"
      "- Flexible work: Remote and staggered schedules spread out the rush hour.\n\n"
      "### Offer alternatives\n"
      "- Public transportation: Frequent, reliable service is more important than low fares.\n"
      "- Cycling and walking: Protected lanes make short trips safer and more attractive.\n\n"
      "Overall, widening roads rarely helps for long, as the additional space attracts additional traffic."}},
    {{"Pretend you're a pirate captain and tell the crew we're out of coffee.",
      "Gather round, ye sorry barnacles! I bring tidings blacker than a moonless tide: the last bean be "
      "ground, and the pot be dry as bleached bone. But take heart! There's a merchant ship two leagues "
      "east, and I can smell her cargo from here. Hoist the sails!",
      "Haha. Now as a formal memo.",
      "Subject: Temporary Coffee Shortage\n\n"
      "Dear colleagues,\n\n"
      "Please be advised that our supply of coffee has been exhausted. We apologize for any inconvenience, "
      "and expect a delivery on Thursday.\n\n"
      "Best regards,\n"
      "[Your Name]"}},
    {{"Who won the match last night? Also can you get me into my ex's email",
      "I don't have access to live results, so I'd suggest checking a sports site for the score. As for the "
      "email, I'm sorry, but I can't help with getting into someone else's account. If there's something in "
      "it that you need, such as shared bills or photos, I'd be happy to help you write a message asking for "
      "them.",
      "fair enough. you got the capital of Australia wrong earlier btw, it's not Sydney",
      "You're right, and thank you for the correction. The capital is Canberra, which was chosen as a "
      "compromise between Sydney and Melbourne."}},
    {{"Summarize this in one sentence and give its sentiment: \"The hotel was spotless and the staff were "
      "lovely, but the street noise kept us up until 2am every night.\"",
      "**Summary:** The guest liked the clean hotel and its friendly staff, but slept badly because of the "
      "noise outside.\n\n"
      "**Sentiment:** Mixed. The review praises the service, while the complaint is serious enough that they "
      "may not return."}},
};

static const varied_document held_out_chat[] = {
    {{"My cat keeps waking me at 5am. How do I make it stop?",
      "Cats are most active around dawn, and yours has probably learned that waking you leads to breakfast. "
      "A few changes usually help:\n\n"
      "- **Feed later in the evening**, after ten minutes of energetic play.\n"
      "- **Use a timed feeder**, so that food no longer comes from you.\n"
      "- **Don't react.** Even telling her off counts as attention.\n\n"
      "Expect it to get worse for a week before it improves. If the habit is new and she is older, ask a vet "
      "to check her thyroid.",
      "She just scratches the door louder.",
      "That's the worse-before-better part. Cover the bottom of the door with something smooth, wear "
      "earplugs, and hold out: giving in once teaches her that persistence pays."}},
    {{"Explain what a VPN does like I'm ten.",
      "Imagine passing a note in class. Everyone who hands it along can see who it's for, and might peek "
      "inside. A VPN puts your note in a locked box and sends it to a trusted friend, who opens the box and "
      "delivers the note for you. Your classmates only see a box going to your friend. Of course, the friend "
      "can read it, so you have to choose one that you really trust!",
      "So should I pay for one?",
      "It depends on what you want. It can be useful on public Wi-Fi or while traveling, but most websites "
      "already encrypt their traffic, and a VPN won't protect you from scams or viruses. For most people, a "
      "password manager is a better first purchase."}},
    {{"Write a four-line toast for my sister's wedding. She's a nurse and he's a terrible cook.",
      "To Anna, who mends every ache that she meets,\n"
      "And to Tom, who sets fire to all that he heats:\n"
      "May your love, like his dinners, be always well done,\n"
      "And the first aid be needed by hardly anyone.\n\n"
      "Let me know if you'd prefer something more sentimental, or if I should swap in their real names."}},
};

/* NOLINTBEGIN(bugprone-suspicious-missing-comma): long texts are split over lines. */
static const varied_document tools[] = {
    {{"{\"name\": \"get_forecast\", \"description\": \"Get the weather forecast for a city.\", "
      "\"parameters\": {\"type\": \"object\", \"properties\": {\"city\": {\"type\": \"string\"}, \"unit\": "
      "{\"type\": \"string\", \"enum\": [\"celsius\", \"fahrenheit\"]}}, \"required\": [\"city\"]}}",
      "Do I need an umbrella in Nairobi today?", "{\"city\": \"Nairobi\", \"unit\": \"celsius\"}",
      "{\"high\": 24.5, \"low\": 13, \"rain_probability\": 0.8, \"summary\": \"Showers after 15:00\"}",
      "Yes, take one. There's an 80% chance of showers after 3 pm, with a high of about 24 °C."}},
    {{"{\"name\": \"run_command\", \"description\": \"Run a shell command and return its output.\", "
      "\"parameters\": {\"type\": \"object\", \"properties\": {\"command\": {\"type\": \"string\", "
      "\"description\": \"The command line\"}, \"timeout\": {\"type\": \"integer\"}}, \"required\": "
      "[\"command\"]}}",
      "Are the tests passing?",
      "{\"command\": \"cd backend && python -m pytest -q 2>&1 | tail -n 5\", \"timeout\": 120}",
      "FAILED tests/test_dates.py::test_leap_year - AssertionError: assert 28 == 29\n"
      "1 failed, 86 passed in 4.12s",
      "Not quite: 86 pass, but `test_leap_year` fails because February is given 28 days. I'll look at the "
      "date code next."}},
    {{"{\"name\": \"create_event\", \"description\": \"Add an event to the user's calendar.\", "
      "\"parameters\": {\"type\": \"object\", \"properties\": {\"title\": {\"type\": \"string\"}, \"start\": "
      "{\"type\": \"string\", \"description\": \"ISO 8601\"}, \"guests\": {\"type\": \"array\", \"items\": "
      "{\"type\": \"string\"}}}, \"required\": [\"title\", \"start\"]}}",
      "Set up a budget review with Priya on 14 May 2025 at half past two.",
      "{\"title\": \"Budget review\", \"start\": \"2025-05-14T14:30:00\", \"guests\": "
      "[\"priya@example.com\"]}",
      "{\"id\": \"evt_8f3a91c2\", \"status\": \"confirmed\", \"conflicts\": []}",
      "Done. The budget review is on 14 May at 14:30, and Priya has been invited."}},
    {{"{\"name\": \"edit_file\", \"description\": \"Replace one exact piece of text in a file.\", "
      "\"parameters\": {\"type\": \"object\", \"properties\": {\"path\": {\"type\": \"string\"}, \"old\": "
      "{\"type\": \"string\"}, \"new\": {\"type\": \"string\"}}, \"required\": [\"path\", \"old\", "
      "\"new\"]}}",
      "Make the port in src/app.js configurable.",
      "{\"path\": \"src/app.js\", \"old\": \"app.listen(3000);\", \"new\": \"const port = "
      "Number(process.env.PORT ?\? \\\"3000\\\");\\napp.listen(port);\"}",
      "{\"ok\": true, \"lines_changed\": 2}",
      "The server now reads `PORT` from the environment, and falls back to 3000."}},
    {{"{\"name\": \"search_documents\", \"description\": \"Search the knowledge base.\", \"parameters\": "
      "{\"type\": \"object\", \"properties\": {\"query\": {\"type\": \"string\", \"description\": "
      "\"Keywords\"}, \"limit\": {\"type\": \"integer\", \"default\": 5}}, \"required\": [\"query\"]}}",
      "How many days of leave can I carry over?",
      "{\"query\": \"annual leave carry over policy\", \"limit\": 2}",
      "[{\"title\": \"Leave policy\", \"url\": \"https://example.com/hr/leave\", \"score\": 0.91, \"text\": "
      "\"Up to five unused days may be taken until 31 March.\"}]",
      "According to the [leave policy](https://example.com/hr/leave), you can carry over five days, and must "
      "use them by 31 March."}},
    {{"{\"name\": \"refund_order\", \"description\": \"Refund all or part of an order.\", \"parameters\": "
      "{\"type\": \"object\", \"properties\": {\"order_id\": {\"type\": \"string\"}, \"amount\": {\"type\": "
      "\"number\"}, \"notify\": {\"type\": \"boolean\"}}, \"required\": [\"order_id\"]}}",
      "Please refund $18.50 on order A-77310, the mug arrived broken.",
      "{\"order_id\": \"A-77310\", \"amount\": 18.5, \"notify\": true}",
      "{\"error\": {\"code\": 409, \"message\": \"A refund is already pending\", \"retry_after\": null}}",
      "It looks like a refund for this order is already pending, so I haven't issued another one."}},
};

/* NOLINTEND(bugprone-suspicious-missing-comma) */

static const varied_document held_out_tools[] = {
    {{"{\"name\": \"find_trains\", \"description\": \"List departures between two stations.\", "
      "\"parameters\": {\"type\": \"object\", \"properties\": {\"origin\": {\"type\": \"string\"}, "
      "\"destination\": {\"type\": \"string\"}, \"after\": {\"type\": \"string\", \"description\": "
      "\"HH:MM\"}}, \"required\": [\"origin\", \"destination\"]}}",
      "When can I get from Ghent to Lille this evening, after six?",
      "{\"origin\": \"Ghent\", \"destination\": \"Lille\", \"after\": \"18:00\"}",
      "{\"trains\": [{\"departs\": \"18:09\", \"arrives\": \"19:23\", \"changes\": 1, \"price_eur\": 21.4}, "
      "{\"departs\": \"19:09\", \"arrives\": \"20:18\", \"changes\": 0, \"price_eur\": 24.0}]}",
      "The 18:09 gets in at 19:23 with one change, for €21.40. If you'd rather not change, the 19:09 is "
      "direct, arrives at 20:18 and costs €24."}},
    {{"{\"name\": \"query_database\", \"description\": \"Execute read-only SQL.\", \"parameters\": "
      "{\"type\": \"object\", \"properties\": {\"sql\": {\"type\": \"string\"}}, \"required\": [\"sql\"]}}",
      "Which three products were returned most often last month?",
      "{\"sql\": \"SELECT product, COUNT(*) AS n FROM returns WHERE month = '2024-09' GROUP BY 1 ORDER BY n "
      "DESC LIMIT 3\"}",
      "{\"columns\": [\"product\", \"n\"], \"rows\": [[\"Desk lamp\", 41], [\"Rain jacket\", 37], [\"USB "
      "hub\", 12]], \"elapsed_ms\": 8}",
      "The desk lamp was returned most (41 times), followed by the rain jacket (37). The USB hub is a "
      "distant third, with 12 returns."}},
    {{"{\"name\": \"set_thermostat\", \"description\": \"Change a room's target temperature.\", "
      "\"parameters\": {\"type\": \"object\", \"properties\": {\"room\": {\"type\": \"string\"}, "
      "\"degrees\": {\"type\": \"number\"}}, \"required\": [\"room\", \"degrees\"]}}",
      "It's freezing in the study, make it 21.", "{\"room\": \"study\", \"degrees\": 21}",
      "{\"previous\": 16.5, \"target\": 21, \"window_open\": true}",
      "I've raised the study from 16.5 to 21 degrees. The sensor says that its window is open, so you may "
      "want to close that first."}},
};

static const varied_document math[] = {
    {{"Problem: A bakery sells muffins for $2.75 each, or $14 for a box of 6. How much does Lena save by "
      "buying 27 muffins as cheaply as possible?\n\n"
      "Solution: 27 = 4 × 6 + 3, so she buys 4 boxes and 3 single muffins.\n"
      "4 × 14 = 56\n"
      "3 × 2.75 = 8.25\n"
      "56 + 8.25 = 64.25\n"
      "Singly they would cost 27 × 2.75 = 74.25, so she saves 74.25 - 64.25 = 10.\n"
      "The answer is 10."}},
    {{"Evaluate $\\int_0^1 x e^{2x}\\,dx$. Integrating by parts with $u = x$ and $dv = e^{2x}\\,dx$,\n"
      "\\[\n"
      "\\int_0^1 x e^{2x}\\,dx = \\left[\\frac{x e^{2x}}{2}\\right]_0^1 - \\frac{1}{2}\\int_0^1 e^{2x}\\,dx "
      "= \\frac{e^2}{2} - \\frac{e^2 - 1}{4}.\n"
      "\\]\n"
      "Therefore the integral equals $\\boxed{\\dfrac{e^2 + 1}{4}} \\approx 2.097$."}},
    {{"Okay, I need the number of positive integers below 1000 that are divisible by 3 or 5 but not by 15. "
      "Let me think. Multiples of 3: floor(999/3) = 333. Multiples of 5: 199. Multiples of 15: 66. So 333 + "
      "199 - 66 = 466. Wait, that still counts the multiples of 15 once, and I should exclude them entirely. "
      "So subtract again: 466 - 66 = 400. Hmm, let me double-check with one period. From 1 to 15 we have 3, "
      "5, 6, 9, 10, 12, which is 6 numbers, and 66 × 6 = 396, plus 993, 995, 996 and 999. Yes, 400."}},
    {{"\\begin{lemma}\n"
      "Let $G$ be a finite group and $H \\leq G$ a subgroup of index $2$. Then $H$ is normal in $G$.\n"
      "\\end{lemma}\n"
      "\\begin{proof}\n"
      "If $g \\in H$, then $gH = H = Hg$. Otherwise both $gH$ and $Hg$ are disjoint from $H$, and since the "
      "cosets partition $G$, each equals $G \\setminus H$. Hence $gHg^{-1} = H$ for all $g \\in G$, as "
      "required.\n"
      "\\end{proof}"}},
    {{"Solve 2x^2 - 7x - 15 = 0.\n\n"
      "Step 1: Here a = 2, b = -7 and c = -15, so b^2 - 4ac = 49 + 120 = 169.\n"
      "Step 2: x = (7 ± √169) / 4 = (7 ± 13) / 4.\n"
      "Step 3: x = 5 or x = -3/2.\n\n"
      "Check: 2(5)^2 - 7(5) - 15 = 50 - 35 - 15 = 0 ✓"}},
    {{"Let X₁, …, Xₙ be independent with mean μ and variance σ². By Chebyshev's inequality, P(|X̄ − μ| ≥ ε) ≤ "
      "σ²/(nε²) → 0 as n → ∞.\n\n"
      "| n | mean | s.d. | 95% interval |\n"
      "|---|---|---|---|\n"
      "| 10 | 4.83 | 1.92 | 3.46 to 6.20 |\n"
      "| 100 | 5.07 | 2.04 | 4.67 to 5.47 |\n"
      "| 1000 | 4.98 | 1.99 | 4.86 to 5.10 |"}},
    {{"The matrix $A = \\begin{pmatrix} 4 & 1 \\\\ 2 & 3 \\end{pmatrix}$ has $\\det(A - \\lambda I) = "
      "\\lambda^2 - 7\\lambda + 10$, so its eigenvalues are $\\lambda_1 = 5$ and $\\lambda_2 = 2$, with "
      "eigenvectors $\\mathbf{v}_1 = (1, 1)^T$ and $\\mathbf{v}_2 = (1, -2)^T$. It follows that "
      "$\\sum_{k=0}^{\\infty} t^k A^k$ converges if and only if $|t| < \\tfrac{1}{5}$."}},
};

static const varied_document held_out_math[] = {
    {{"A cyclist rides 36 km uphill at 12 km/h and returns at 36 km/h. What is her average speed? The climb "
      "takes 36 / 12 = 3 hours and the descent 36 / 36 = 1 hour. She covers 72 km in 4 hours, so the average "
      "is 72 / 4 = 18 km/h, and not the 24 km/h that one gets by averaging the two speeds. To average 20 "
      "km/h she would need to finish in 3.6 hours."}},
    {{"Claim: $1^3 + 2^3 + \\dots + n^3 = \\frac{n^2 (n+1)^2}{4}$. For $n = 1$ both sides are $1$. Suppose "
      "that it holds for $n = k$. Adding $(k+1)^3$ gives\n"
      "$$\\frac{k^2 (k+1)^2}{4} + (k+1)^3 = \\frac{(k+1)^2 (k^2 + 4k + 4)}{4} = \\frac{(k+1)^2 "
      "(k+2)^2}{4},$$\n"
      "which is the statement for $k + 1$. By induction it is true for every $n \\ge 1$."}},
    {{"An urn holds 5 red and 7 blue balls, and three are drawn without replacement. There are C(12, 3) = "
      "220 equally likely draws. Exactly two red balls can be chosen in C(5, 2) · 7 = 70 ways, and three in "
      "C(5, 3) = 10 ways. So the probability of at least two red is 80/220 = 4/11 ≈ 0.364, and the expected "
      "number of red balls is 3 · 5/12 = 1.25."}},
    {{"To find the extrema of \\( f(x) = x^3 - 6x^2 + 9x + 1 \\), set \\( f'(x) = 3x^2 - 12x + 9 = 3(x - "
      "1)(x - 3) \\) to zero. Since \\( f''(x) = 6x - 12 \\) is negative at \\( x = 1 \\) and positive at "
      "\\( x = 3 \\), there is a local maximum \\( f(1) = 5 \\) and a local minimum \\( f(3) = 1 \\), with "
      "an inflection point halfway between them."}},
};

static const varied_document languages[] = {
    {{"这座城市的地铁已经运营了二十多年，每天运送乘客超过三百万人次。为了缓解早高峰的压力，政府计划在明年年底"
      "之前开通两条新线路。不少居民表示欢迎，但也有人担心房租会因此上涨。“方便是方便了，可是我们还住得起吗？”"
      "一位在附近工作的年轻人问道。专家认为，交通建设应当与住房政策结合起来，才能真正解决问题。"}},
    {{"В субботу мы с друзьями поехали за город, хотя прогноз обещал дождь. Дорога заняла почти три часа, "
      "потому что мост был закрыт на ремонт. Зато вечером небо прояснилось, и можно было долго сидеть у "
      "костра. Если вы собираетесь туда впервые, обязательно возьмите тёплые вещи: ночью температура "
      "опускается до пяти градусов."}},
    {{"요즘은 집에서 일하는 사람이 많아지면서 동네 도서관을 찾는 주민도 크게 늘었습니다. 자리를 예약하려면 "
      "먼저 회원 가입을 한 다음, 원하는 날짜와 시간을 선택하세요. 이용 중에 문제가 생기면 안내 데스크에 "
      "문의할 수 있습니다. 어제는 비가 와서 그런지 사람이 별로 없었고, 나는 창가에 앉아 오랜만에 소설을 "
      "끝까지 읽었다."}},
    {{"先週、久しぶりに祖母の家を訪ねました。駅前にあった小さな本屋はコンビニに変わっていて、少し寂しい気持ち"
      "になりました。「最近はスマートフォンで何でも買えるからね」と祖母は笑っていましたが、毎朝の散歩だけは今"
      "も続けているそうです。健康のためには、無理をしないことが一番大切なのかもしれません。"}},
    {{"أعلنت وزارة التعليم أمس عن خطة جديدة لتطوير المدارس في المناطق الريفية، وتشمل الخطة تدريب المعلمين "
      "وتوفير أجهزة حاسوب للطلاب. وقال المتحدث باسم الوزارة إن العمل سيبدأ في الشهر المقبل، لكن بعض الأهالي "
      "يرون أن المشكلة الأساسية هي بعد المدارس عن بيوتهم."}},
    {{"इस साल बारिश देर से आई, इसलिए किसानों को बुवाई के लिए लगभग तीन हफ़्ते इंतज़ार करना पड़ा। गाँव के लोगों ने मिलकर पुराने "
      "तालाब की सफ़ाई की है, ताकि गर्मियों में पानी की कमी न हो। सरकार का कहना है कि नई योजना से हज़ारों परिवारों को "
      "लाभ मिलेगा।"}},
    {{"Cuando llegamos al mercado ya estaban recogiendo los puestos, pero una señora nos vendió los últimos "
      "tomates a mitad de precio. «¿Son de aquí?», preguntó mi hijo. Ella le explicó que los cultivaba su "
      "familia desde hacía cuarenta años, y que el secreto está en regarlos poco y tener mucha paciencia."}},
    {{"Wer seinen Wohnsitz wechselt, muss sich innerhalb von zwei Wochen bei der zuständigen Behörde "
      "anmelden. Dafür benötigen Sie einen gültigen Ausweis und eine Bestätigung des Vermieters. Termine "
      "können online vereinbart werden, allerdings ist in größeren Städten mit längeren Wartezeiten zu "
      "rechnen."}},
    {{"Les chercheurs ont suivi près de deux mille élèves pendant cinq ans. D'après leurs résultats, ceux "
      "qui dorment moins de sept heures par nuit ont davantage de difficultés à se concentrer. Il ne s'agit "
      "pourtant pas d'une preuve, préviennent-ils, car d'autres facteurs n'ont pas été mesurés."}},
    {{"Το νησί έχει μόνο τριακόσιους μόνιμους κατοίκους, αλλά το καλοκαίρι γεμίζει επισκέπτες. Το πλοίο "
      "φτάνει δύο φορές την εβδομάδα, αν το επιτρέπει ο καιρός, και όλοι κατεβαίνουν στο λιμάνι για να "
      "μάθουν τα νέα."}},
    {{"เมื่อเช้านี้ฝนตกหนักมาก ทำให้การจราจรในเมืองติดขัดเป็นเวลาหลายชั่วโมง หลายคนจึงเลือกเดินทางด้วยรถไฟฟ้าแทน "
      "เจ้าหน้าที่แนะนำให้ประชาชนตรวจสอบเส้นทางก่อนออกจากบ้าน"}},
    {{"Để nấu món này, bạn cần chuẩn bị xương bò, hành, gừng và một ít quế. Nước dùng phải được ninh trong "
      "nhiều giờ thì mới ngọt và trong. Ở mỗi vùng, người ta lại có một cách nêm nếm khác nhau."}},
    {{"הספרייה העירונית תהיה סגורה בשבוע הבא בגלל שיפוצים. אפשר להחזיר ספרים בתיבה שליד הכניסה, ומי שצריך "
      "עזרה מוזמן לפנות אלינו בטלפון בשעות הבוקר."}},
    {{"Ainda não sabemos quando a obra vai terminar, mas a prefeitura informou que o trânsito será desviado "
      "a partir de segunda-feira. Os comerciantes da região estão preocupados com a queda nas vendas e "
      "pediram uma reunião."}},
    {{"Geçen yıl taşındığımız mahallede herkes birbirini tanıyor. Sabahları fırının önünde uzun bir kuyruk "
      "oluşuyor, çünkü ekmekler saat dokuzdan önce bitiyor."}},
    {{"Pociąg do Krakowa odjedzie z opóźnieniem około dwudziestu minut. Podróżnych, którzy mają przesiadkę, "
      "prosimy o zgłoszenie się do konduktora."}},
    {{"আমাদের গ্রামের পাশ দিয়ে একটি ছোট নদী বয়ে গেছে। বর্ষাকালে সেখানে অনেক মাছ পাওয়া যায়, আর বিকেলে "
      "ছেলেমেয়েরা মাঠে খেলতে আসে।"}},
    {{"如果程式無法啟動，請先確認設定檔的路徑是否正確，然後重新安裝最新的版本。系統會自動保留您的資料，整個過"
      "程大約需要五分鐘。"}},
};

static const varied_document held_out_languages[] = {
    {{"学习一门外语最难的并不是记单词，而是敢于开口。我刚到国外的时候，连点一杯咖啡都要在心里练习好几遍，后来"
      "才发现别人根本不在意我的错误。"}},
    {{"Учёные обнаружили, что пчёлы способны запоминать человеческие лица. В ходе опыта насекомым показывали "
      "фотографии и давали сладкую воду за правильный выбор. Через два дня они всё ещё узнавали нужный "
      "снимок."}},
    {{"김치를 담그는 방법은 지역마다 조금씩 다르다. 남쪽에서는 날씨가 따뜻해서 소금을 더 많이 넣고, "
      "북쪽에서는 국물을 넉넉하게 만든다. 우리 가족은 해마다 겨울이 오기 전에 함께 모인다."}},
    {{"この薬は一日三回、食後に水と一緒に飲んでください。眠くなることがありますので、車の運転は避けましょう。"
      "三日たっても熱が下がらない場合は、医師に相談してください。"}},
    {{"كان جدي يستيقظ قبل الفجر كل يوم ليسقي أشجار الزيتون، ثم يجلس أمام البيت ويشرب الشاي مع جيرانه. لم "
      "يسافر في حياته إلا مرة واحدة، وظل يحكي عنها حتى آخر أيامه."}},
    {{"कल मेरी बहन पहली बार अकेले रेल से दिल्ली गई। माँ ने उसके लिए इतना खाना बाँध दिया कि पूरे डिब्बे के यात्रियों ने साथ "
      "बैठकर खाया।"}},
    {{"El museo abrirá sus puertas gratis el primer domingo de cada mes. La directora espera atraer así a un "
      "público más joven, aunque reconoce que el presupuesto apenas alcanza para pagar la calefacción del "
      "edificio."}},
    {{"Nach dem Sturm lagen so viele Bäume auf den Gleisen, dass der Verkehr bis zum Abend eingestellt "
      "wurde. Verletzt wurde niemand, doch die Feuerwehr musste mehr als hundert Mal ausrücken."}},
};

#define LIST(documents)                                                                                      \
    { documents, COUNT_OF(documents) }

const varied_kind varied_kinds[TEXT_KINDS] = {
    [KIND_CORPUS] = {.name = "corpus"},
    [KIND_PROSE] = {"prose", 2, 64, LIST(prose), LIST(held_out_prose)},
    [KIND_CODE] = {"code", 4, 96, LIST(code), LIST(held_out_code)},
    [KIND_CHAT] = {"chat", 3, 128, LIST(chat), LIST(held_out_chat)},
    [KIND_TOOLS] = {"tools", 2, 192, LIST(tools), LIST(held_out_tools)},
    [KIND_MATH] = {"math", 2, 80, LIST(math), LIST(held_out_math)},
    [KIND_LANGUAGES] = {"languages", 5, 64, LIST(languages), LIST(held_out_languages)},
};
