//! Servers that use the login of a command-line tool in the user's home folder. Such a server lists
//! its tools without the login, so `connect` would not notice that every call fails.

use super::host::{Host, Variables};
use super::{Skip, is_in, skip, words};

/// Words in a server's name, the path of the login that such a server uses, and the variable that
/// overrides that path.
const LOGINS: [(&str, &str, &str); 5] = [
    ("aws awslabs", "~/.aws", "AWS_SHARED_CREDENTIALS_FILE"),
    ("azure", "~/.azure", "AZURE_CONFIG_DIR"),
    ("gcloud gcp bigquery", "~/.config/gcloud", "GOOGLE_APPLICATION_CREDENTIALS"),
    ("gmail", "~/.gmail-mcp", "GMAIL_CREDENTIALS_PATH"),
    ("k8s kubectl kubernetes", "~/.kube/config", "KUBECONFIG"),
];

/// For a server whose entry gives it no secret and no file: skips it if it needs such a login.
pub(super) fn check(names: &[String], variables: &Variables, host: &Host) -> Result<(), Skip> {
    let mut found = Vec::from_iter(names.iter().flat_map(|name| words(name)));
    if found.iter().any(|word| is_in("docs documentation", word)) {
        return Ok(());
    }
    found.extend(variables.contains_key("AWS_PROFILE").then_some("aws"));
    for (signs, login, variable) in LOGINS {
        if found.iter().any(|word| is_in(signs, word))
            && host.path(login).is_some_and(|path| path.exists())
        {
            return skip(format!(
                "it seems to use your login in {login}, which a container does not see; to give it \
                 that, put the login's path in its variable {variable}, and import again"
            ));
        }
    }
    Ok(())
}
