//! Database scopes, with real `psql` and `pgbench` in containers.

mod external;

use std::fs;
use std::os::unix::fs::symlink;

use crate::harness::{Purser, Signal, assert_says, cluster, portable_tool, psql, wait_until};

const AGENTS: &str = "[agents.a]\n$AGENT\n[agents.b]\n$AGENT";

/// One statement that writes slowly and without end, and sends its client nothing.
const FILL: &str = "set client_min_messages = error; create table if not exists junk (line text);
    do $$ begin for i in 1..2000 loop
        insert into junk select repeat('x', 1000) from generate_series(1, 500); perform pg_sleep(0.02);
    end loop; end $$";

fn scopes(purser: &Purser) -> Vec<String> {
    let rows = purser.run(&["db", "ls", "--json"]).json();
    rows.as_array().unwrap().iter().map(|row| row["scope"].as_str().unwrap().into()).collect()
}

/// What a script printed before it failed.
#[track_caller]
fn failure(mut script: crate::harness::Running) -> String {
    assert!(!script.wait().success(), "{}", script.stdout());
    script.stdout()
}

#[test]
fn pgbench_copy_and_cancel_work_and_a_container_cancels_only_its_own_queries() {
    let purser = Purser::start(AGENTS, &[]);
    let bench = "pgbench -qi $DATABASE_URL 2>&1 && pgbench -c 8 -t 10 -M prepared $DATABASE_URL";
    assert_says(&purser.send("a", bench).ok(), &["processed: 80/80"]);

    let copy = "seq -f %0200g 20000 >in
        psql -Xq $DATABASE_URL -c 'create table t (line text)' -c 'copy t from stdin' <in
        psql -Xq $DATABASE_URL -c 'copy (table t order by 1) to stdout' | cmp - in && wc -c <in";
    assert_eq!(purser.send("a", copy).ok(), "4020000");

    let interrupted = "psql -X $DATABASE_URL -c 'select pg_sleep(600)' 2>&1 &
        until [ -e /shared/interrupt ]; do sleep 0.05; done; kill -INT $!; wait";
    let sleeper = purser.send("a", interrupted);
    purser.wait_for_query("a");
    purser.write("shared/interrupt", "");
    assert_says(&sleeper.ok(), &["canceling statement due to user request"]);

    let sleeper = purser.send("a", "python3 -S /programs/backend_key.py sleep /shared/key");
    purser.wait_for_query("a");
    wait_until("the key", || fs::read(purser.path("shared/key")).is_ok_and(|key| !key.is_empty()));
    purser.send("b", "python3 -S /programs/backend_key.py cancel /shared/key").ok();
    let terminate = "select pg_terminate_backend(pid) from pg_stat_activity
        where state = 'active' and pid <> pg_backend_pid()";
    assert_eq!(purser.db_shell("a", terminate).ok(), "t");
    assert_eq!(sleeper.ok(), "57P01", "it was terminated, and not cancelled");
}

#[test]
fn a_scope_reaches_nothing_of_anothers_whatever_it_asks_for() {
    let purser = Purser::start(AGENTS, &[]);
    let store = "create table secret as select 1; select lo_from_bytea(7, 'x') \\g /dev/null
        select current_user";
    let theirs = purser.sql("a", store).ok();
    let who = "select current_user, current_database(), to_regclass('secret') is null,
        (select count(*) from pg_largeobject_metadata)";
    let own = purser.sql("b", "select current_user").ok();
    assert_ne!(own, theirs);

    let asked = [(&*theirs, &*theirs), ("purser", "postgres"), ("postgres", "template1")];
    for (user, database) in asked {
        let url = format!("postgres://{user}@127.0.0.1:81/{database}?replication=database");
        assert_eq!(purser.send("b", &psql(&url, who)).ok(), format!("{own}|{own}|t|0"));
    }
    let as_them = format!("$DATABASE_URL&options=-crole%3D{theirs}");
    assert_says(&failure(purser.send("b", &psql(&as_them, who))), &["permission denied"]);
    let escapes = [
        &*format!("set role {theirs}"),
        &format!("create database copy template {theirs}"),
        &format!("select pg_database_size('{theirs}')"),
        "create extension dblink",
        "create extension postgres_fdw",
        "select lo_import('PG_VERSION')",
        "select pg_read_file('PG_VERSION')",
        "copy (select) to program 'true'",
        "table pg_authid",
    ];
    let script = format!("\\set ON_ERROR_STOP 0\n\\set VERBOSITY sqlstate\n{};", escapes.join(";"));
    let refusals = purser.sql("b", &script).ok();
    assert_eq!(refusals.matches("ERROR:  42501").count(), escapes.len(), "{refusals}");

    let mut elsewhere = purser.run(&["db", "shell", "b", "--", "-d", "postgres", "-c", "select"]);
    assert!(!elsewhere.wait().success());
    assert_says(&elsewhere.stderr(), &["no pg_hba.conf entry"]);

    // Nor can it lock itself out, or keep the operator from dropping it.
    let stubborn = format!("alter role {own} password 'x'; alter database {own} is_template true");
    purser.sql("b", &stubborn).ok();
    assert_eq!(purser.sql("b", "create table mine (); select 1").ok(), "1");
    purser.run(&["db", "drop", "b"]).ok();
    assert_eq!(scopes(&purser), ["a"]);
    purser.run(&["db", "drop", "b"]).fails(1, &["no database scope \"b\"", "purser db ls"]);
    assert_eq!(purser.sql("b", "select to_regclass('mine') is null").ok(), "t");
    assert_eq!(purser.db_shell("a", "table secret").ok(), "1");
}

#[test]
fn tools_share_data_as_their_scope_says_and_it_outlasts_restarts_and_a_new_image() {
    let config = |own: &str| {
        format!(
            "[tools.own]\n{own}
            [tools.passing]\n$TOOL\ntype = 'transient'
            [tools.team]\n$TOOL\nscope = 'template'
            [tools.all]\n$TOOL\nscope = 'global'
            [templates.crew]
            [agents.a]\n$AGENT\ntemplate = 'crew'\ntools = ['own', 'passing', 'team', 'all']
            [agents.b]\ntemplate = 'crew'\ntools = ['own', 'team', 'all']
            [agents.c]\ntools = ['team', 'all']"
        )
    };
    let mut purser = Purser::start(&config("$TOOL"), &[]);
    assert!(scopes(&purser).is_empty() && !purser.path(".purser/postgres").exists());
    let sign = |purser: &Purser, agent: &str, tool: &str| {
        let sql = format!(
            "set client_min_messages = error; create table if not exists t (n serial, who text);
            insert into t (who) values ('{agent}'); select string_agg(who, '' order by n) from t"
        );
        purser.tool_sql(agent, tool, &sql)
    };
    let signed = |tool, agents: &[&str]| -> Vec<_> {
        agents.iter().map(|agent| sign(&purser, agent, tool)).collect()
    };
    assert_eq!(signed("own", &["a", "b"]), ["a", "b"]);
    assert_eq!(signed("team", &["a", "b", "c"]), ["a", "ab", "c"]);
    assert_eq!(signed("all", &["a", "b", "c"]), ["a", "ab", "abc"]);
    assert_eq!(signed("passing", &["a"]), ["a"]);
    assert_eq!(purser.sql("a", "select to_regclass('t') is null").ok(), "t");
    let all = ["a", "a/own", "a/passing", "b/own", "c/team", "global:all", "template:crew/team"];
    assert_eq!(scopes(&purser), all);

    purser.run(&["stop", "a"]).ok();
    assert_eq!(sign(&purser, "a", "passing"), "aa");
    purser.run(&["restart", "a/own"]).ok();
    assert_eq!(sign(&purser, "a", "own"), "aa");

    purser.down(Signal::TERM);
    fs::create_dir(purser.path("image")).unwrap();
    for folder in ["bin", "lib", "lib64"] {
        symlink(format!("usr/{folder}"), purser.path("image").join(folder)).unwrap();
    }
    let programs = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/programs");
    let folder = format!(
        "image = 'rootfs:./image'
        volumes = ['/usr:/usr:ro', '{programs}:/programs:ro']
        command = ['/usr/bin/python3', '-S', '/programs/stdio_server.py']"
    );
    purser.configure(&config(&if cluster::is_in_use() { portable_tool() } else { folder }));
    purser.up();
    assert_eq!(sign(&purser, "a", "own"), "aaa");
}

#[test]
fn a_database_stops_at_its_size_keeps_its_rows_and_can_be_shrunk_by_its_owner() {
    let purser = Purser::start(&format!("[database]\nsize = '16MiB'\n{AGENTS}"), &[]);
    purser.sql("a", "create table kept as select 7").ok();
    let fill = || assert_says(&failure(purser.sql("a", FILL)), &["terminating connection"]);
    fill();
    purser.logged("more than `[database] size` of 16.0 MiB");
    assert_says(&purser.sql("a", "table kept").ok(), &["WARNING", "`[database] size`", "\n7"]);
    purser.sql("a", "truncate junk").ok();
    assert_eq!(purser.sql("a", "table kept").ok(), "7");

    // Each new session could add some more, so the third is refused.
    fill();
    fill();
    assert_says(&failure(purser.sql("a", "select")), &["FATAL", "purser db shell a"]);
    assert_eq!(purser.sql("b", "select 1").ok(), "1");
    assert_says(&purser.run(&["df"]).ok(), &["16.0 MiB  over its limit"]);
    purser.db_shell("a", "drop table junk").ok();
    assert_eq!(purser.sql("a", "table kept").ok(), "7");
}

#[test]
fn temporary_files_and_a_query_whose_client_has_left_count_against_the_size() {
    let purser = Purser::start(&format!("[database]\nsize = '16MiB'\n{AGENTS}"), &[]);
    let spill = "set work_mem = '64kB';
        select pg_sleep(600), * from (select repeat('x', 1000) || n from generate_series(1, 40000) n
        order by 1 offset 0) sorted";
    assert_says(&failure(purser.sql("a", spill)), &["terminating connection"]);
    assert_eq!(purser.sql("a", "select 1").ok(), "1");

    let late = FILL.replace("begin for", "begin perform pg_sleep(1); for");
    let _writer = purser.sql("b", &format!("set client_connection_check_interval = 0; {late}"));
    wait_until("its database", || scopes(&purser).len() == 2);
    let asleep = "select count(*) from pg_stat_activity where wait_event = 'PgSleep'";
    wait_until("the query", || purser.db_shell("b", asleep).ok() == "1");
    purser.run(&["stop", "b"]).ok();
    purser.logged("the database of b holds");
}

#[test]
fn past_a_bound_what_is_written_to_the_servers_shared_catalogs_ends_the_sessions_too() {
    let purser = Purser::start(AGENTS, &[]);
    let rows = "create table t as select repeat('x', 1000) from generate_series(1, 20000)";
    purser.sql("a", rows).ok();
    purser.reload(&format!("[database]\nsize = '16MiB'\n{AGENTS}"));
    // The sessions may be ended once here, if the last of those rows were not measured yet.
    wait_until("a session", || purser.sql("a", "select pg_sleep(0.6)").wait().success());
    let comment =
        "do $$ declare noise text := string_agg(md5(n::text), '') from generate_series(1, 9000) n;
        begin for i in 1..200 loop
            execute format('comment on database %I is %L', current_database(), noise);
            perform pg_sleep(0.05);
        end loop; end $$";
    assert_says(&failure(purser.sql("a", comment)), &["terminating connection"]);
    assert_eq!(purser.sql("b", "select 1").ok(), "1");
}

#[test]
fn a_larger_database_still_opens_and_a_reload_changes_the_limits() {
    let mut purser = Purser::start(AGENTS, &[]);
    let rows = "create table t as select repeat('x', 1000) from generate_series(1, 20000)";
    purser.sql("a", rows).ok();
    purser.down(Signal::TERM);
    purser.configure(&format!("[database]\nsize = '16MiB'\nconnections = 1\n{AGENTS}"));
    purser.up();
    let second = "select count(*) from t;\n\\! psql -XAtc 'select 2' $DATABASE_URL 2>&1";
    let said = purser.sql("a", second).ok();
    assert_says(&said, &["WARNING", "20000", "raise `[database] connections`"]);
    purser.reload(AGENTS);
    assert_eq!(purser.sql("a", second).ok(), "20000\n2");
}

#[test]
fn a_killed_server_is_started_again_even_past_a_backend_that_is_too_busy_to_notice() {
    let purser = Purser::start(AGENTS, &[]);
    purser.sql("a", "create table t as select 7").ok();
    let spin = "set client_connection_check_interval = 0; do $$ begin loop end loop; end $$";
    let spinner = purser.sql("a", spin);
    purser.wait_for_query("a");
    let (killed, backends) = (purser.postmaster(), purser.postmaster().descendants());
    killed.kill();

    assert_ne!(purser.postmaster(), killed);
    wait_until("the old backends to end", || !backends.iter().any(|it| it.is_alive()));
    assert_says(&failure(spinner), &["server closed the connection"]);
    assert_eq!(purser.sql("a", "table t").ok(), "7");
}

/// `tests/run` also runs this in the guest, as an ordinary user.
#[test]
fn the_private_server_is_unprivileged_and_ends_with_a_killed_daemon_losing_no_commit() {
    let mut purser = Purser::start(AGENTS, &[]);
    assert_eq!(purser.sql("a", "create table t as select 7; show listen_addresses").ok(), "");
    let status = purser.postmaster().file("status");
    let ids = status.lines().find_map(|line| line.strip_prefix("Uid:")).unwrap();
    assert!(ids.split_whitespace().all(|id| id != "0"), "{ids}");
    purser.down(Signal::KILL);
    purser.up();
    assert_eq!(purser.sql("a", "table t").ok(), "7");
}

#[test]
fn without_postgresql_the_program_is_told_what_to_install_and_all_else_works() {
    let purser = Purser::start(&format!("[database]\nprograms = './shared'\n{AGENTS}"), &[]);
    let said = failure(purser.sql("a", "select"));
    assert_says(&said, &["FATAL", "install the package `postgresql`"]);
    assert_eq!(purser.send("a", "echo fine").ok(), "fine");
    assert!(scopes(&purser).is_empty());
}

#[test]
fn a_backup_carries_the_databases_whether_the_daemon_is_up_or_down() {
    let mut old = Purser::start(AGENTS, &[]);
    old.sql("a", "create table t as select 'up' as said").ok();
    let unfinished = old.sql("a", "begin; insert into t values ('never'); select pg_sleep(600)");
    old.wait_for_query("a");
    old.run(&["backup", "up.tar"]).ok();
    old.db_shell("a", "insert into t values ('down')").ok();
    old.down(Signal::KILL);
    drop(unfinished);
    old.run(&["backup", "down.tar"]).ok();

    let mut new = Purser::new(AGENTS);
    let path = |name| old.path(name).display().to_string();
    for (archive, rows) in [("down.tar", "up\ndown"), ("up.tar", "up")] {
        new.run(&["restore", &path(archive), "--key", &path(".purser/vault.key")]).ok();
        new.up();
        assert_eq!(new.sql("a", "table t").ok(), rows);
        new.down(Signal::TERM);
    }
}
