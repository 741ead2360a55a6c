//! A tool reaches what was lent, with the agent's rights, and nothing else.

use super::{config, lending};
use crate::harness::{Purser, assert_says};

#[test]
fn no_path_or_link_leads_out_of_what_was_lent() {
    let purser = lending("", "");
    purser.in_agent(
        "echo private >/tmp/outside; ln -s /tmp/outside absolute; ln -s ../tmp/outside relative
        ln -s /proc/1/root magic",
    );
    let seen = purser.in_tool(
        "ln -s /tmp own; cat absolute relative ../tmp/outside own/outside magic/tmp/outside
        ln -L absolute hard; echo changed >absolute; chmod 777 absolute",
    );
    assert!(!seen.contains("private"), "{seen}");
    assert_eq!(seen.matches("cat: ").count(), 5, "{seen}");
    assert_eq!(purser.in_agent("cat /tmp/outside; stat -c %a /tmp/outside"), "private\n644");
}

#[test]
fn a_folder_that_becomes_a_link_under_the_tools_feet_leads_nowhere() {
    let purser = lending("", "");
    purser.in_agent("mkdir d; echo private >/tmp/outside");
    let swap =
        "until [ -e /shared/in ]; do sleep 0.01; done; rmdir d; ln -s /tmp d; touch /shared/go";
    let agent = purser.send("coder", swap);
    let seen = purser.in_tool(
        "cd d; touch /shared/in; until [ -e /shared/go ]; do sleep 0.01; done; cat outside",
    );
    agent.ok();
    assert_says(&seen, &["cat: outside: "]);
}

#[test]
fn the_tool_has_the_agents_rights_and_leaves_no_set_user_id_program() {
    let mounts =
        "mounts = [{ agent = '/usr/share', tool = '/ro' }, { agent = '/etc', tool = '/e' },
        { agent = '/workspace', tool = '/data' }]";
    let purser = Purser::start(&config(&mounts.replace('\n', ""), "user = '1000'"), &[]);
    purser.in_agent("echo locked >locked; chmod 0 locked");
    let seen = purser.in_tool("cd /data; cat locked; touch /ro/x; touch run; chmod 6755 run");
    assert_says(&seen, &["locked: Permission denied", "Read-only file system"]);
    assert_eq!(purser.in_agent("stat -c '%a %u' run"), "755 1000");
}

#[test]
fn a_path_that_cannot_be_lent_fails_the_agents_start_with_the_reason() {
    let mut purser = Purser::new("");
    purser.vault_set("login", "token-0");
    purser.write("shared/file", "");
    std::fs::create_dir(purser.path("shared/folder")).unwrap();
    std::os::unix::fs::symlink("/", purser.path("shared/link")).unwrap();
    std::os::unix::fs::symlink("folder", purser.path("shared/alias")).unwrap();
    purser.up();
    let secret = "secrets.LOGIN = { file = '/shared/alias/login/token' }\nbind.LOGIN = 'login'";
    for (mount, reason) in [
        ("'/nowhere'", "\"/nowhere\" does not exist in the agent's container"),
        ("'/shared/none', kind = 'file'", "\"/shared/none\" does not exist"),
        ("'/shared/file'", "add kind = \"file\""),
        ("'/shared/folder', kind = 'file'", "is not a regular file"),
        ("'/shared/link'", "leads through a symbolic link"),
        ("'/proc/1'", "never lent"),
        ("'/dev/purser-proxy', kind = 'file'", "never lent"),
        ("'/shared/folder'", "would expose the secret"),
        ("'/shared/folder/login/token', kind = 'file'", "would expose the secret"),
    ] {
        purser
            .reload(&config(&format!("mounts = [{{ tool = '/data', agent = {mount} }}]"), secret));
        purser.send("coder", "true").fails(1, &["its tool box did not start", reason]);
    }
}

#[test]
fn a_secret_that_a_link_leads_into_a_volume_is_not_lent_by_the_volumes_other_name() {
    let agent = "image = 'rootfs:./root'
        command = ['/bin/sh']
        volumes = ['home:/home', 'home:/lent/again']
        secrets.LOGIN = { file = '/config/login/token' }
        bind.LOGIN = 'login'";
    let config = config("mounts = [{ agent = '/lent', tool = '/data' }]", "");
    let mut purser = Purser::new(&config.replace("$AGENT", agent));
    std::fs::create_dir_all(purser.path("root/bin")).unwrap();
    std::fs::copy("/bin/busybox", purser.path("root/bin/sh")).unwrap();
    std::os::unix::fs::symlink("home", purser.path("root/config")).unwrap();
    purser.vault_set("login", "token-0");
    purser.up();
    assert_eq!(purser.in_agent("cat /config/login/token"), "token-0");
    assert_eq!(purser.in_tool("find /data/again -type f -printf '%P %s'"), "login/token 0");
}
