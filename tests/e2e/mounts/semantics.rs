//! What a mount does that a local folder does too.

use super::{config, lending};
use crate::harness::{Purser, assert_says};

#[test]
fn seeded_random_operations_give_the_same_results_on_the_mount_as_in_a_local_folder() {
    let purser = lending("", "");
    for seed in 1..=2 {
        let compare =
            format!("python3 /programs/file_operations.py {seed} 1000 /tmp/{seed} {seed}");
        assert_eq!(purser.in_tool(&compare), "same", "seed {seed}");
    }
}

#[test]
fn a_change_in_the_agent_is_seen_by_the_tools_next_open_or_listing_within_one_call() {
    let purser = lending("", "");
    // Each waits for the other through a volume, so that nothing but the open can tell the mount.
    let turn = |name| format!("until [ -e /shared/{name} ]; do sleep 0.001; done");
    purser.in_agent("mkdir d; for f in same longer replaced gone; do echo old >d/$f; done");
    let agent = purser.send(
        "coder",
        &format!(
            "cd d; {}; echo new >same; echo 'new and longer' >longer; echo swapped >t; mv t replaced
            rm gone; echo made >made; touch /shared/changed",
            turn("read")
        ),
    );
    let seen = purser.in_tool(&format!(
        "cd d; cat * made >/dev/null 2>&1; ls -l >/dev/null; touch /shared/read; {}
        cat same longer replaced made gone; echo *",
        turn("changed")
    ));
    agent.ok();
    let expected = "new\nnew and longer\nswapped\nmade\ncat: gone: No such file or directory\n\
        longer made replaced same";
    assert_eq!(seen, expected);
}

#[test]
fn a_listing_after_a_stat_of_every_file_shows_what_the_agent_has_changed_since() {
    let purser = lending("", "");
    purser.in_agent("touch $(seq 20)");
    let agent = purser.send(
        "coder",
        "until [ -e /shared/seen ]; do sleep 0.001; done
        rm 1 2; mkdir 2; ln -s 3 link; echo longer >20; touch /shared/changed",
    );
    let script = "python3 -S <<'END'
import os
for name in range(1, 20): os.lstat(str(name))
open('/shared/seen', 'w')
while not os.path.exists('/shared/changed'): pass
listed = {it.name: it for it in os.scandir()}
print('1' in listed, listed['2'].is_dir(), listed['link'].is_symlink(), os.stat('20').st_size)
print(all(it.inode() == os.lstat(name).st_ino for name, it in listed.items()))
END";
    assert_eq!(purser.in_tool(script), "False True True 7\nTrue");
    agent.ok();
}

#[test]
fn a_file_that_grew_since_its_folder_was_listed_is_sent_whole() {
    let purser = lending("", "");
    purser.in_agent("printf old >f");
    let grow =
        "until [ -e /shared/listed ]; do sleep 0.001; done; echo er >>f; touch /shared/grown";
    let agent = purser.send("coder", grow);
    // BusyBox copies with `sendfile`, and never asks for the size.
    let read = "echo *; touch /shared/listed; until [ -e /shared/grown ]; do sleep 0.001; done
        busybox cat f";
    assert_eq!(purser.in_tool(read), "f\nolder");
    agent.ok();
}

#[test]
fn a_lock_file_that_the_agent_removes_can_be_made_at_the_tools_next_try() {
    let purser = lending("", "");
    purser.in_agent("touch lock");
    let agent = purser.send(
        "coder",
        "until [ -e /shared/tried ]; do sleep 0.001; done; rm lock; touch /shared/free",
    );
    let tries = "make() { python3 -Sc 'open(\"lock\", \"x\")' 2>/dev/null; echo $?; }
        make; touch /shared/tried; until [ -e /shared/free ]; do sleep 0.001; done; make";
    assert_eq!(purser.in_tool(tries), "1\n0");
    agent.ok();
}

#[test]
fn git_status_in_the_tool_sees_an_edit_that_the_agent_made_just_before_the_call() {
    let purser = lending("", "");
    let status = r#"ask box_sh '{"command":"git status --porcelain"}'"#;
    let seen = purser.in_agent(&format!(
        "git init -q; for n in $(seq 30); do echo a >f$n; done; touch -d @1000 f*; git add .
        git -c user.name=A -c user.email=a@example.org commit -qm first
        {status}; echo b >f7; {status}"
    ));
    assert_eq!(seen.trim(), "M f7");
}

#[test]
fn a_large_file_and_a_folder_of_several_pages_come_whole() {
    let purser = lending("", "");
    let survey = "cksum big; tail -c +3000001 big | cksum; ls many | cksum";
    let made = purser.in_agent(&format!(
        "seq 2000000 >big; mkdir many; (cd many; seq 7000 | xargs touch); {survey}"
    ));
    assert_eq!(purser.in_tool(survey), made);
    assert_eq!(purser.in_tool("cp big copy; stat -f -c %b ."), purser.in_agent("stat -f -c %b ."));
    purser.in_agent("cmp big copy");
}

#[test]
fn a_lock_keeps_the_other_side_out_and_a_wait_for_it_ends_with_the_lock_or_a_signal() {
    let purser = lending("", "");
    let holder = purser.send(
        "coder",
        "flock lock sh -c 'touch /shared/held; until [ -e /shared/enough ]; do sleep 0.01; done'",
    );
    purser.wait_for_file("shared/held");
    let tries = "flock -n lock true; echo $?; timeout 0.1 flock lock true; echo $?
        touch /shared/enough; flock lock true; echo $?";
    assert_eq!(purser.in_tool(tries), "1\n124\n0");
    holder.ok();
}

#[test]
fn a_file_mount_follows_its_name_and_is_rewritten_in_place_but_not_removed() {
    let mounts = "mounts = [{ agent = '/shared/note', tool = '/in/note', kind = 'file' }]";
    let mut purser = Purser::new(&config(mounts, ""));
    purser.write("shared/note", "first\n");
    purser.up();
    assert_eq!(
        purser.in_tool("busybox cat /in/note; ls /in; echo second >/in/note"),
        "first\nnote"
    );
    assert_eq!(purser.in_agent("cd /shared; cat note; echo third one >t; mv t note"), "second");
    assert_says(&purser.in_tool("busybox cat /in/note; rm /in/note"), &["third one\n", "busy"]);
}
