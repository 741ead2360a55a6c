//! How a program is started in a container that has mounts.
//!
//! A spawn blocks until the child calls `exec`. If the working folder or the interpreter is on a
//! FUSE mount, the child needs the proxy's thread to relay its file requests, and the two deadlock.
//! So the child first executes the proxy's binary, which is on no mount. The spawn then returns,
//! and the child then executes the program.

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

/// If this process is such a child, executes the program or exits. Otherwise returns.
pub(crate) fn exec_if_child() {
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
