//! The remedy for a host whose AppArmor denies user namespaces to programs with no profile.

use std::path::Path;
use std::{env, fs};

use super::{Report, Verdict};

const RESTRICTION: &str = "/proc/sys/kernel/apparmor_restrict_unprivileged_userns";
const PROFILE: &str = include_str!("../../../deploy/apparmor");

pub(super) fn check(report: &mut Report, container_ran: bool) {
    let says = |file, text| fs::read_to_string(file).is_ok_and(|it| it.trim() == text);
    // With subordinate ids, some containers can start even without a profile.
    let is_allowed = container_ran && !says("/proc/self/attr/current", "unconfined");
    if says(RESTRICTION, "1") && !is_allowed && !rustix::process::geteuid().is_root() {
        let cause = "AppArmor gives user namespaces only to programs whose profile allows them";
        let remedy = env::current_exe().ok().and_then(|binary| commands(&binary)).map_or(
            "move purser to a path of plain letters, and run `purser doctor` again".into(),
            |commands| format!("run these commands, and restart the daemon:\n{commands}"),
        );
        let verdict = if container_ran { Verdict::Warn } else { Verdict::Fail };
        report.add("apparmor", verdict, format_args!("{cause}; {remedy}"));
    }
}

/// Shell commands that load a profile for `binary`. `None` if its path would need escaping.
fn commands(binary: &Path) -> Option<String> {
    let is_plain = |c: char| c.is_alphanumeric() || "/._-+ ".contains(c);
    let binary = binary.to_str().filter(|path| path.chars().all(is_plain))?;
    // Each copy of the binary needs a profile with a name of its own.
    let name = match binary {
        "/usr/bin/purser" => "purser".into(),
        _ => binary[1..].replace(|c: char| !c.is_ascii_alphanumeric(), "."),
    };
    let rules = PROFILE.lines().map(str::trim).filter(|it| !it.is_empty() && !it.starts_with('#'));
    let rules: Vec<_> = rules.map(|rule| format!("'{rule}'")).collect();
    let rules =
        rules.join(" ").replace("purser \"/usr/bin/purser\"", &format!("{name} \"{binary}\""));
    let file = format!("/etc/apparmor.d/{name}");
    Some(format!("printf '%s\\n' {rules} | sudo tee {file}\nsudo apparmor_parser -r {file}"))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn the_commands_write_a_profile_for_this_copy_of_the_binary_and_load_it() {
        let commands = commands("/home/a b/bin/purser".as_ref()).unwrap();
        let script = format!("sudo() {{ [ $1 != tee ] || cat; echo \"$@\"; }}\n{commands}");
        let printed = Command::new("sh").args(["-c", &script]).output().unwrap().stdout;
        let expected = "abi <abi/4.0>,\ninclude <tunables/global>
profile home.a.b.bin.purser \"/home/a b/bin/purser\" flags=(unconfined) {
userns,\ninclude if exists <local/purser>\n}\ntee /etc/apparmor.d/home.a.b.bin.purser
apparmor_parser -r /etc/apparmor.d/home.a.b.bin.purser\n";
        assert_eq!(String::from_utf8_lossy(&printed), expected);
    }

    #[test]
    fn a_path_that_a_shell_or_apparmor_would_interpret_gets_no_commands() {
        for path in ["/a'b/purser", "/*/purser", "/{a,b}/purser", "/a\n/purser"] {
            assert_eq!(commands(path.as_ref()), None);
        }
    }
}
