//! How a program is started in a container that has mounts.
//!
//! A spawn waits for the child's `exec`. If the way there led over a mount, as a working folder or
//! an interpreter may, it would wait for an answer that only the waiting thread can carry. So the
//! child first becomes this binary again, which is on no mount, and goes on from there.

use std::env;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, exit};

use super::LaunchError;

/// The `argv[0]` that makes this binary such a child.
const NAME: &str = "purser-relaunch";

/// The command for `executable`, to which its arguments are yet to be added.
pub(super) fn command(executable: &Path, name: &str, workdir: &Path) -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(NAME).arg(executable).arg(name).arg(workdir);
    command
}

/// If this process is such a child, it becomes the program or exits.
pub(crate) fn if_asked() {
    let mut args = env::args_os();
    if args.next().is_none_or(|name| name != NAME) {
        return;
    }
    let [executable, name, workdir] = std::array::from_fn(|_| args.next().unwrap_or_default());
    if let Err(error) = env::set_current_dir(&workdir) {
        eprintln!("cannot enter the working folder {workdir:?}: {error}; check `workdir`");
    } else {
        let error = Command::new(&executable).arg0(name).args(args).exec();
        eprintln!("{}", LaunchError::Start(executable.into(), error));
    }
    exit(LaunchError::EXIT.code().into())
}
