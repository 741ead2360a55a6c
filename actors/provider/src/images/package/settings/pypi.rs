//! The settings of pip or of uv. The two rank indexes differently, and giving one the other's list
//! could install a public package in place of a private one. So each is given only its own.

use std::io;
use std::path::PathBuf;

use super::{IN_MEMORY, PackageError, Settings, User, lines, mountable, text};

const DEFAULT_REGISTRY: &str = "https://pypi.org";

/// The variables that are passed on, without their `PIP_` or `UV_` prefix.
const VARIABLES: [&str; 15] = [
    "CERT",
    "CLIENT_CERT",
    "DEFAULT_INDEX",
    "DEFAULT_TIMEOUT",
    "EXCLUDE_NEWER",
    "EXTRA_INDEX_URL",
    "FIND_LINKS",
    "HTTP_TIMEOUT",
    "INDEX",
    "INSECURE_HOST",
    "NATIVE_TLS",
    "NO_INDEX",
    "PROXY",
    "RETRIES",
    "TRUSTED_HOST",
];

pub(super) fn read(user: &User) -> Result<Settings, PackageError> {
    let (pip, mut uv) = (of_pip(user)?, of_uv(user)?);
    let usual = user.home.as_ref().map(|home| home.join(".local/bin/uv"));
    let mut programs = user.programs("uv").chain(usual).filter_map(|uv| uv.canonicalize().ok());
    // A version manager's shim needs the rest of that manager.
    let program = programs.find(|program| !program.ends_with("shims/uv"));
    let mut settings = match program {
        Some(program) if pip.hosts.is_empty() || !uv.hosts.is_empty() => {
            uv.public_paths.extend(mountable(&program));
            uv.variables.insert("UV".to_owned(), program.display().to_string());
            uv
        }
        None if !uv.hosts.is_empty() => return Err(PackageError::NoUv),
        _ => pip,
    };
    take_netrc(&mut settings, user)?;
    settings.scan_url(DEFAULT_REGISTRY);
    Ok(settings)
}

fn with_variables(prefix: &str, user: &User) -> Settings {
    let is_wanted = |name: &str| VARIABLES.iter().any(|start| name.starts_with(start));
    let mut settings = Settings::default();
    settings.take_variables(user, |name| name.strip_prefix(prefix).is_some_and(is_wanted));
    settings
}

fn of_pip(user: &User) -> Result<Settings, PackageError> {
    let mut settings = with_variables("PIP_", user);
    let files = [
        Some("/etc/xdg/pip/pip.conf".into()),
        Some("/etc/pip.conf".into()),
        user.home.as_ref().map(|home| home.join(".pip/pip.conf")),
        user.path("XDG_CONFIG_HOME", ".config").map(|folder| folder.join("pip/pip.conf")),
        user.variables.get("PIP_CONFIG_FILE").map(PathBuf::from),
    ];
    let mut folders = Vec::new();
    for file in files.iter().flatten() {
        let Some(text) = text(file, user)? else { continue };
        let mut key = "";
        for line in lines(&text) {
            // An indented line continues the previous key.
            let pair = line.split_once(['=', ':']).filter(|_| !line.starts_with([' ', '\t']));
            key = pair.map_or(key, |(key, _)| key);
            settings.scan(key, pair.map_or(line, |(_, value)| value));
        }
        // The fetch runs these two commands in place of `pip install`.
        for section in ["[wheel]", "[download]"] {
            let text = text.replace("[wheel]", "[unused]").replace("[download]", "[unused too]");
            let folder = format!("{IN_MEMORY}/{}", folders.len());
            settings
                .files
                .insert(format!("{folder}/pip/pip.conf"), text.replace("[install]", section));
            folders.push(folder);
        }
    }
    settings.variables.insert("XDG_CONFIG_DIRS".to_owned(), folders.join(":"));
    Ok(settings)
}

fn of_uv(user: &User) -> Result<Settings, PackageError> {
    let mut settings = with_variables("UV_", user);
    let files = match user.variables.get("UV_CONFIG_FILE") {
        Some(file) => [None, Some(file.into())],
        None => [
            Some("/etc/uv/uv.toml".into()),
            user.path("XDG_CONFIG_HOME", ".config").map(|folder| folder.join("uv/uv.toml")),
        ],
    };
    for (variable, file) in ["XDG_CONFIG_DIRS", "XDG_CONFIG_HOME"].into_iter().zip(files) {
        let Some(file) = file else { continue };
        let Some(text) = text(&file, user)? else { continue };
        // The parser's own error quotes the line, which may hold a credential.
        let broken = |_| PackageError::Settings(file, io::Error::other("it is not valid TOML"));
        scan_toml(&mut settings, "", &toml::Value::Table(text.parse().map_err(broken)?));
        let folder = format!("{IN_MEMORY}/{variable}");
        settings.files.insert(format!("{folder}/uv/uv.toml"), text);
        settings.variables.insert(variable.to_owned(), folder);
    }
    Ok(settings)
}

fn scan_toml(settings: &mut Settings, key: &str, value: &toml::Value) {
    match value {
        toml::Value::String(text) => settings.scan(key, text),
        toml::Value::Array(items) => items.iter().for_each(|it| scan_toml(settings, key, it)),
        toml::Value::Table(table) => table.iter().for_each(|(k, it)| scan_toml(settings, k, it)),
        _ => {}
    }
}

/// Takes the logins of the configured registries, and no others.
fn take_netrc(settings: &mut Settings, user: &User) -> Result<(), PackageError> {
    let Some(file) = user.path("NETRC", ".netrc") else { return Ok(()) };
    let text = text(&file, user)?.unwrap_or_default();
    let words: Vec<_> = lines(&text).flat_map(str::split_whitespace).collect();
    let mut kept = String::new();
    for entry in words.split(|word| matches!(*word, "machine" | "default")) {
        let Some((host, pairs)) = entry.split_first() else { continue };
        if settings.hosts.iter().any(|it| it.rsplit_once(':').is_some_and(|(it, _)| it == *host)) {
            pairs.windows(2).for_each(|pair| settings.scan(pair[0], pair[1]));
            kept += &format!("machine {}\n", entry.join(" "));
        }
    }
    let file = format!("{IN_MEMORY}/netrc");
    settings.variables.insert("NETRC".to_owned(), file.clone());
    settings.files.insert(file, kept);
    Ok(())
}
