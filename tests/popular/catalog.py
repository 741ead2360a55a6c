"""The servers, what to fill into each one's README entry, and the job that each must do.

In any text, `{key}` is the server's key and `{home}`, `{project}` and `{files}` are the user's folders.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

# Only the services and the user's files have this word, so a server that answers it has reached them.
PROOF = "quince"

SITE = "orchard.example"
PAGE = f"""<!doctype html><html><head><title>Orchard</title></head><body><main><article>
<h1>Fruit</h1><p>{f"A {PROOF} is hard and sour until it has been cooked for a long time. " * 12}</p>
<button onclick="this.textContent = 'picked ' + 6 * 7">Pick</button></article></main></body></html>"""


@dataclass
class Server:
    package: str
    job: str
    # Tools to call in turn, with their arguments. The last one's result must have `expect`.
    calls: list[tuple[str, dict[str, Any]]]
    expect: str = PROOF
    # The README's placeholders, and their values.
    fill: dict[str, str] = field(default_factory=dict)
    # A stand-in's replies, by the start of the URL. Without the server's key, it answers 401.
    service: dict[str, Any | Callable[[Any], Any]] = field(default_factory=dict)
    key_prefix: str = ""
    # A file that the job must leave on the host.
    leaves: str = ""
    # The fixtures of `prepare.py` that it needs.
    needs: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.package.partition(":")[2]

    @property
    def key(self) -> str:
        has_key = any("{key}" in value for value in self.fill.values())
        return self.key_prefix + hashlib.sha1(self.package.encode()).hexdigest() if has_key else ""


def stripe(message: Any) -> Any:
    """Stripe's package relays to a remote MCP server."""
    results = {
        "initialize": {
            "protocolVersion": "2025-06-18",
            "capabilities": {"tools": {}},
            "serverInfo": {"name": "stripe", "version": "1"},
        },
        "tools/list": {"tools": [{"name": "list_products", "inputSchema": {"type": "object"}}]},
        "tools/call": {"content": [{"type": "text", "text": PROOF}]},
    }
    if not message or "id" not in message:
        return None
    if message["method"] not in results:
        return {"jsonrpc": "2.0", "id": message["id"], "error": {"code": -32601, "message": "no"}}
    return {"jsonrpc": "2.0", "id": message["id"], "result": results[message["method"]]}


HIT = {"title": PROOF, "url": f"https://{SITE}/", "description": "", "content": "", "score": 1}
OFFICIAL = "npm:@modelcontextprotocol/server-"

PLAYWRIGHT = Server(
    "npm:@playwright/mcp",
    "opens a page and clicks a button",
    [
        ("browser_navigate", {"url": f"http://{SITE}/"}),
        ("browser_click", {"element": "the button", "target": "button"}),
        ("browser_take_screenshot", {"type": "png"}),
        ("browser_evaluate", {"function": "() => document.body.innerText"}),
    ],
    expect="picked 42",
    service={f"{SITE}/": PAGE},
    needs=("chromium",),
)

SERVERS = [
    PLAYWRIGHT,
    Server(
        "npm:chrome-devtools-mcp",
        "opens a page and reads it",
        [("new_page", {"url": f"http://{SITE}/"}), ("take_snapshot", {"pageId": 2})],
        service={f"{SITE}/": PAGE},
        needs=("chromium",),
    ),
    Server(
        "npm:@upstash/context7-mcp",
        "finds a library",
        [("resolve-library-id", {"libraryName": "fruit", "query": "jam"})],
        fill={"YOUR_API_KEY": "{key}"},
        key_prefix="ctx7sk-",
        service={"context7.com/api/v2/libs/search": {"results": [{"id": "/a/b", **HIT}]}},
    ),
    Server(
        f"{OFFICIAL}filesystem",
        "edits a file",
        [
            ("edit_file", {"path": "{files}/note", "edits": [{"oldText": "a ", "newText": "2 "}]}),
            ("read_text_file", {"path": "{files}/note"}),
        ],
        expect=f"2 {PROOF}",
        fill={"/Users/username/Desktop": "{home}/Desktop", "/path/to/other/allowed/dir": "{files}"},
    ),
    Server(
        f"{OFFICIAL}sequential-thinking",
        "keeps a chain of thoughts",
        [
            (
                "sequentialthinking",
                {
                    "thought": "a",
                    "thoughtNumber": n,
                    "totalThoughts": 2,
                    "nextThoughtNeeded": n < 2,
                },
            )
            for n in (1, 2)
        ],
        expect='"thoughtHistoryLength": 2',
    ),
    Server(
        f"{OFFICIAL}github",
        "lists commits",
        [("list_commits", {"owner": "a", "repo": "b"})],
        fill={"<YOUR_TOKEN>": "{key}"},
        key_prefix="ghp_",
        service={"api.github.com/repos/a/b/commits": [{"commit": {"message": PROOF}}]},
    ),
    Server(
        f"{OFFICIAL}memory",
        "saves an entity and reads it",
        [
            (
                "create_entities",
                {"entities": [{"name": "fig", "entityType": "", "observations": []}]},
            ),
            ("read_graph", {}),
        ],
        expect="fig",
    ),
    Server(
        f"{OFFICIAL}postgres",
        "queries PostgreSQL",
        [("query", {"sql": "select name from fruit"})],
        fill={"//localhost": "//me:{key}@localhost"},
        needs=("postgres",),
    ),
    Server(
        f"{OFFICIAL}everything",
        "adds numbers",
        [("get-sum", {"a": 40, "b": 2})],
        expect="is 42",
    ),
    Server(
        "npm:@notionhq/notion-mcp-server",
        "searches pages",
        [("API-post-search", {"query": "jam"})],
        fill={"ntn_****": "{key}"},
        key_prefix="ntn_",
        service={"api.notion.com/v1/search": {"results": [HIT]}},
    ),
    Server(
        f"{OFFICIAL}google-maps",
        "finds an address",
        [("maps_geocode", {"address": "orchard"})],
        fill={"<YOUR_API_KEY>": "{key}"},
        key_prefix="AIza",
        service={
            "maps.googleapis.com/maps/api/geocode/json": {
                "status": "OK",
                "results": [{"geometry": {}, "formatted_address": PROOF}],
            }
        },
    ),
    Server(
        "npm:@circleci/mcp-server-circleci",
        "lists projects",
        [("list_followed_projects", {"params": {}})],
        fill={"your-circleci-token": "{key}"},
        service={
            "circleci.com/api/private/me/followed-projects": {
                "items": [{"name": PROOF, "slug": "gh/a/b", "vcs_type": "github"}],
                "next_page_token": None,
            }
        },
    ),
    Server(
        "npm:@stripe/mcp",
        "lists products",
        [("list_products", {})],
        fill={"STRIPE_SECRET_KEY": "{key}"},
        key_prefix="rk_test_",
        service={"mcp.stripe.com/": stripe},
    ),
    Server(
        "npm:tavily-mcp",
        "searches the web",
        [("tavily_search", {"query": "jam"})],
        fill={"your-api-key-here": "{key}"},
        key_prefix="tvly-",
        service={"api.tavily.com/search": {"results": [HIT]}},
    ),
    Server(
        f"{OFFICIAL}slack",
        "reads a channel",
        [("slack_get_channel_history", {"channel_id": "C01234567"})],
        fill={"xoxb-your-bot-token": "{key}"},
        key_prefix="xoxb-",
        service={"slack.com/api/conversations.history": {"messages": [{"text": PROOF}]}},
    ),
    Server(
        "npm:firecrawl-mcp",
        "scrapes a page",
        [("firecrawl_scrape", {"url": f"https://{SITE}/"})],
        fill={"YOUR-API-KEY": "{key}"},
        key_prefix="fc-",
        service={"api.firecrawl.dev/v2/scrape": {"success": True, "data": {"markdown": PROOF}}},
    ),
    Server(
        f"{OFFICIAL}brave-search",
        "searches the web",
        [("brave_web_search", {"query": "jam"})],
        fill={"YOUR_API_KEY_HERE": "{key}"},
        service={"api.search.brave.com/res/v1/web/search": {"web": {"results": [HIT]}}},
    ),
    Server(
        "npm:figma-developer-mcp",
        "reads a design",
        [("get_figma_data", {"fileKey": "abc"})],
        fill={"YOUR-KEY": "{key}"},
        key_prefix="figd_",
        service={
            "api.figma.com/v1/files/abc": {
                "name": PROOF,
                "document": {"children": [{"id": "0:1", "name": PROOF, "type": "CANVAS"}]},
                "components": {},
                "componentSets": {},
                "styles": {},
            }
        },
    ),
    Server(
        "npm:@eslint/mcp",
        "lints a file of the project",
        [("lint-files", {"filePaths": ["{project}/jam.js"]})],
        expect=f"'{PROOF}' is assigned a value but never used",
    ),
    Server(
        "npm:@winor30/mcp-server-datadog",
        "lists monitors",
        [("get_monitors", {})],
        fill={
            "<YOUR_API_KEY>": "{key}",
            "<YOUR_APP_KEY>": "{key}0",
            "<YOUR_SITE>": "datadoghq.com",
            "<YOUR_SUBDOMAIN>": "api",
        },
        service={
            "api.datadoghq.com/api/v1/monitor": [{"name": PROOF, "query": "", "type": "log alert"}]
        },
    ),
    Server(
        "npm:@antv/mcp-server-chart",
        "has a chart drawn",
        [("generate_pie_chart", {"data": [{"category": "fig", "value": 1}]})],
        service={"antv-studio.alipay.com/api/gpt-vis": {"success": True, "resultObj": PROOF}},
    ),
    Server(
        "npm:@hubspot/mcp-server",
        "lists contacts",
        [("hubspot-list-objects", {"objectType": "contacts"})],
        fill={"<your-private-app-access-token>": "{key}"},
        key_prefix="pat-na1-",
        service={"api.hubspot.com/crm/v3/": {"results": [{"id": PROOF}]}},
    ),
    Server(
        "npm:@perplexity-ai/mcp-server",
        "searches the web",
        [("perplexity_search", {"query": "jam"})],
        fill={"your_key_here": "{key}"},
        key_prefix="pplx-",
        service={"api.perplexity.ai/search": {"results": [HIT]}},
    ),
    Server(
        "pypi:mcp-server-git",
        "commits, under the user's name",
        [
            ("git_add", {"repo_path": "{project}", "files": ["jam.js"]}),
            ("git_commit", {"repo_path": "{project}", "message": "Add jam"}),
            ("git_show", {"repo_path": "{project}", "revision": "HEAD"}),
        ],
        expect=f"ada@{PROOF}.example",
        fill={"path/to/git/repo": "{project}"},
    ),
    Server(
        "pypi:awslabs.aws-documentation-mcp-server",
        "reads a page of the documentation",
        [("read_documentation", {"url": "https://docs.aws.amazon.com/fruit.html"})],
        service={"docs.aws.amazon.com/fruit.html": PAGE},
    ),
    Server(
        "pypi:mcp-server-fetch",
        "turns an HTML page into Markdown",
        [("fetch", {"url": f"https://{SITE}/"})],
        expect=f"\nA {PROOF} is hard",
        service={f"{SITE}/": PAGE},
        needs=("readability",),
    ),
    Server(
        "pypi:mcp-atlassian",
        "reads an issue",
        [("jira_get_issue", {"issue_key": "JAM-1"})],
        fill={"your_api_token": "{key}", "your-company": "orchard"},
        service={
            "orchard.atlassian.net/rest/api/2/issue/JAM-1": {
                "id": "1",
                "key": "JAM-1",
                "fields": {"summary": PROOF},
            },
            "orchard.atlassian.net/rest/api/2/field": [],
        },
    ),
    Server(
        "pypi:office-word-mcp-server",
        "writes a document and reads it",
        [
            ("create_document", {"filename": "jam.docx"}),
            ("add_paragraph", {"filename": "jam.docx", "text": "fig jam"}),
            ("get_document_text", {"filename": "jam.docx"}),
        ],
        expect="fig jam",
        leaves="{project}/jam.docx",
    ),
    Server(
        "pypi:excel-mcp-server",
        "writes a workbook and reads it",
        [
            ("create_workbook", {"path": "{files}/jam.xlsx"}),
            (
                "write_range",
                {"path": "{files}/jam.xlsx", "sheet": "Sheet1", "at": "A1", "rows": [["fig"]]},
            ),
            ("read_range", {"path": "{files}/jam.xlsx", "sheet": "Sheet1"}),
        ],
        expect="fig",
        leaves="{files}/jam.xlsx",
        fill={"/path/to/workbooks": "{files}"},
    ),
    Server(
        "pypi:cli-mcp-server",
        "runs `cat`",
        [("run_command", {"command": "cat note"})],
        fill={"</your/desired/dir>": "{files}"},
    ),
    Server(
        "pypi:mcp-server-time",
        "converts a time",
        [
            (
                "convert_time",
                {"source_timezone": "UTC", "time": "12:00", "target_timezone": "Asia/Tokyo"},
            )
        ],
        expect="T21:00:00+09:00",
    ),
    Server(
        "pypi:mcp-grafana",
        "finds a dashboard",
        [("search_dashboards", {"query": "jam"})],
        fill={"<your service account token>": "{key}"},
        key_prefix="glsa_",
        service={"localhost:3000/api/search": [{"uid": "a", "type": "dash-db", "title": PROOF}]},
    ),
    Server(
        "pypi:duckduckgo-mcp-server",
        "searches the web",
        [("search", {"query": "jam"})],
        service={
            "html.duckduckgo.com/html": '<div class="result"><h2 class="result__title">'
            f'<a href="https://{SITE}/">{PROOF}</a></h2></div>'
        },
    ),
]
