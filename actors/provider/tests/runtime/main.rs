//! Real containers of the embedded runtime, with a shell script in the proxy's place.
//!
//! They run as root or as an ordinary user; `tests/guest/run` has the other kinds of host.
#![cfg(test)]

mod ceilings;
mod confinement;
mod guard;
mod lifetime;
mod rig;
mod roots;
mod users;
mod volumes;

use purser_provider::runtime::embedded::{
    ensure_delegated_cgroup, join_subordinate_ids, run_launcher_if_asked,
};

// The test harness owns `main` and starts threads, so what `purser` does first in `main` is done
// here by the loader.
#[used]
#[expect(unsafe_code)]
#[unsafe(link_section = ".init_array")]
static BEFORE_MAIN: extern "C" fn() = {
    extern "C" fn before_main() {
        run_launcher_if_asked();
        join_subordinate_ids();
        lifetime::run_daemon_if_asked();
        ensure_delegated_cgroup();
    }
    before_main
};
