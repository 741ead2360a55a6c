//! Servers that drive a browser. Such a server lists its tools without one, so `connect` would not
//! notice that the browser cannot start in a container.

use super::draft::Draft;
use super::host::{Text, Variables};
use super::{Skip, is_in, skip};

/// The browsers that Playwright downloads. It finds the others on the host.
const DOWNLOADED: [&str; 3] = ["chromium", "firefox", "webkit"];

/// These open a window, or drive the browser that the user has open.
const ON_DESKTOP: &str = "@angiejones/mcp-selenium @browsermcp/mcp @executeautomation/playwright-mcp-server \
                          @modelcontextprotocol/server-puppeteer puppeteer-mcp-server";

/// Downloads the browser `$0` if the home folder lacks it, and then starts the server.
const DOWNLOAD: &str =
    r#"playwright-mcp install-browser --no-shell "$0" >&2 && exec playwright-mcp "$@""#;

const LOCAL_PAGES: &str = "to let it reach your development server, add that to its `network`, as \
                           in [\"public\", \"localhost:3000\"]";

/// Changes the entry of `package` so that its browser starts with no display, and without the user
/// namespaces that its own sandbox needs.
pub(super) fn adapt(
    draft: &mut Draft,
    package: &str,
    arguments: &mut Vec<Text>,
    variables: &mut Variables,
) -> Result<(), Skip> {
    let words = Vec::from_iter(arguments.iter().flat_map(|it| it.value.splitn(2, '=')));
    let has_any = |options: &str| options.split(' ').any(|option| words.contains(&option));
    let uses_desktop = "it uses the browser on your desktop, which a container cannot reach";
    match package {
        _ if is_in(ON_DESKTOP, package) => return skip(uses_desktop),
        "next-devtools-mcp" => {
            draft.note(LOCAL_PAGES);
            return Ok(());
        }
        "@playwright/mcp" if has_any("--extension") => return skip(uses_desktop),
        "@playwright/mcp" if has_any("--cdp-endpoint --endpoint") => return Ok(()),
        "@playwright/mcp" => {
            let option = words.iter().skip_while(|word| **word != "--browser").nth(1).copied();
            let browser = option.or(variables.get("PLAYWRIGHT_MCP_BROWSER").map(|it| &*it.value));
            let browser = browser.filter(|it| DOWNLOADED.contains(it));
            if let Some(browser) = browser.filter(|_| !has_any("--executable-path")) {
                draft.set_list("command", ["sh", "-c", DOWNLOAD, browser].map(String::from).into());
                draft.set("start_timeout", "10m");
                draft.note(format!("it downloads {browser} into its home at its first start"));
            }
            variables.insert("PLAYWRIGHT_MCP_SANDBOX".into(), "false".into());
        }
        "chrome-devtools-mcp" if has_any("--autoConnect --auto-connect") => {
            return skip(uses_desktop);
        }
        "chrome-devtools-mcp" => {
            if has_any("-u --browserUrl --browser-url -w --wsEndpoint --ws-endpoint") {
                return Ok(());
            }
            let headless = (!has_any("--headless")).then_some("--headless");
            arguments
                .extend(headless.into_iter().chain(["--chrome-arg=--no-sandbox"]).map(Text::from));
        }
        _ => return Ok(()),
    }
    variables.remove("DISPLAY");
    draft.note(LOCAL_PAGES);
    draft.note(
        "its browser has no window and a new profile, and the container takes the place of the \
         browser's own sandbox",
    );
    Ok(())
}
