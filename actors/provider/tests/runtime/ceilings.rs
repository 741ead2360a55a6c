//! Each ceiling is enforced, or is reported as unenforced.

use std::{env, fs};

use purser_wire::payload::run::Exit;
use purser_wire::payload::sandbox::Ceiling;

use crate::rig::{Job, MIB, Rig, STUBBORN, cgroups_of, is_root};

/// Whether this host enforces `ceiling`. Where it does not, checks that the runtime refuses a
/// container that requires it.
async fn is_enforced(rig: &Rig, ceiling: Ceiling) -> bool {
    let enforced = !rig.job("").start().await.unenforced.contains(&ceiling);
    // In a test VM, `PURSER_GUEST` says which kind of host it is. Elsewhere only root is sure to
    // have cgroups.
    match env::var("PURSER_GUEST") {
        Ok(host) => assert_eq!(enforced, host != "undelegated"),
        Err(_) => assert!(enforced || !is_root(), "root has no cgroup for {ceiling}"),
    }
    if !enforced {
        require(rig.job(""), ceiling).is_refused("Delegate=yes").await;
    }
    enforced
}

fn require(job: Job, ceiling: Ceiling) -> Job {
    job.with(|spec| spec.sandbox.required.push(ceiling))
}

#[actix_rt::test]
async fn memory_past_the_ceiling_ends_it_as_out_of_memory_or_is_reported() {
    let rig = Rig::new();
    if is_enforced(&rig, Ceiling::Memory).await {
        let hog = "dd if=/dev/zero of=/dev/null bs=64M count=1";
        let job = |script: &str| rig.job(script).with(|spec| spec.memory = 16 * MIB);
        assert_eq!(job(hog).exit().await, Exit::OutOfMemory);
        assert_eq!(job(&format!("exec {hog}")).exit().await, Exit::OutOfMemory);
        assert_eq!(rig.job(hog).exit().await, Exit::Status(0));

        let mut survivor = job(&format!("{hog}; {STUBBORN}")).ready().await;
        survivor.handle.kill();
        assert_eq!(survivor.handle.ended().await, Exit::Signal(9));
    }
}

#[actix_rt::test]
async fn processes_past_the_ceiling_do_not_start_or_it_is_reported() {
    let rig = Rig::new();
    if is_enforced(&rig, Ceiling::Pids).await {
        let job = rig.job("for n in 1 2 3 4 5 6 7 8; do sleep 600 & echo $n; done");
        let job = job.with(|spec| spec.sandbox.pids = Some(4));
        job.exit().await;
        assert!(job.log().starts_with("1\n2\n3\n") && job.log().contains("can't fork"));
        assert!(!job.log().contains("\n4\n"), "{}", job.log());
    }
}

#[actix_rt::test]
async fn cpus_and_pids_have_defaults_or_are_reported() {
    let rig = Rig::new();
    if is_enforced(&rig, Ceiling::Cpus).await {
        for (cpus, quota) in [(None, "200000"), (Some(0.25), "25000")] {
            let job = rig.job(STUBBORN).with(|spec| spec.sandbox.cpus = cpus);
            let started = job.ready().await;
            let cgroups = cgroups_of(&job.spec.run);
            let settings = cgroups.iter().flat_map(|cgroup| {
                let members = fs::read_to_string(cgroup.join("cgroup.procs")).unwrap();
                assert!(members.lines().any(|pid| pid.parse().ok() == started.pid));
                ["cpu.max", "cpu.cfs_quota_us", "pids.max"].map(|file| cgroup.join(file))
            });
            let texts = settings.filter_map(|file| fs::read_to_string(file).ok());
            let mut values: Vec<_> =
                texts.map(|text| text.split_whitespace().next().unwrap().to_owned()).collect();
            values.sort();
            assert_eq!(values, [quota, "512"]);
        }
    }
}

#[actix_rt::test]
async fn writes_past_the_disk_ceiling_fail() {
    let rig = Rig::new();
    let script = "dd if=/dev/zero of=/tmp/a bs=1M count=4 2>/dev/null && echo fits
        dd if=/dev/zero of=/b bs=1M count=8 2>&1 | grep -o 'No space'";
    let job = require(rig.job(script), Ceiling::Disk).with(|spec| spec.disk = 8 * MIB);
    assert_eq!(job.lines().await, ["fits", "No space"]);
}

#[actix_rt::test]
async fn as_root_the_disk_is_not_memory_and_without_root_it_is() {
    let rig = Rig::new();
    let job = rig.job("dd if=/dev/zero of=/a bs=1M count=48").with(|spec| spec.memory = 32 * MIB);
    let fits = is_root() || rig.runtime.unenforced().contains(&Ceiling::Memory);
    assert_eq!(job.exit().await, if fits { Exit::Status(0) } else { Exit::OutOfMemory });
}
