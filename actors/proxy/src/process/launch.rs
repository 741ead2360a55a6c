//! Works out the program's command line, environment and working folder, and starts it.

use std::collections::BTreeMap;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::rc::Rc;
use std::sync::Arc;
use std::{fs, io};

use purser_wire::payload::adapter::Entry;
use purser_wire::payload::boot::Boot;
use tokio::net::unix::pipe::{Receiver, Sender};

use super::confine::Confinement;
use super::{Exit, ExitWatch, Init, Owner, relaunch};
use crate::output::Output;
use crate::trust::{self, Trust};

#[derive(Debug, thiserror::Error)]
pub(crate) enum LaunchError {
    #[error("the image has no command; set `command`")]
    NoCommand,
    #[error("command {0:?} is not in the container (PATH is {1:?}); check `command` and `image`")]
    NotFound(String, String),
    #[error("command {0:?} is not an executable file; check `command` and the file's mode")]
    NotExecutable(PathBuf),
    #[error("cannot make the working folder {0:?}: {1}; check `workdir`")]
    Workdir(PathBuf, io::Error),
    #[error("cannot build the system call filter: {0}")]
    Filter(#[from] seccompiler::BackendError),
    #[error("cannot start {:?}: {}; {}", .0, .1, remedy(.1))]
    Start(PathBuf, io::Error),
}

fn remedy(error: &io::Error) -> &'static str {
    match error.kind() {
        io::ErrorKind::NotFound => "the image lacks its interpreter or loader",
        io::ErrorKind::WouldBlock => "raise `pids`",
        io::ErrorKind::OutOfMemory => "raise `memory`",
        _ => "check `command`, `user` and the image's architecture",
    }
}

impl LaunchError {
    /// What a shell exits with when it cannot run a command.
    pub(crate) const EXIT: Exit = Exit::Status(126);
}

/// A process's standard input and output, for a program that talks on them.
pub(crate) struct Pipes {
    pub(crate) stdin: Sender,
    pub(crate) stdout: Receiver,
}

/// A command that was found, ready to be started any number of times.
#[derive(Clone)]
pub(crate) struct Launch {
    pub(crate) init: Rc<Init>,
    pub(crate) output: Rc<Output>,
    pub(crate) owner: Owner,
    pub(crate) env: BTreeMap<String, String>,
    pub(crate) trust: Rc<Trust>,
    executable: PathBuf,
    name: String,
    args: Vec<String>,
    workdir: PathBuf,
    confinement: Arc<Confinement>,
    has_mounts: bool,
}

impl Launch {
    /// Applies the entry's overrides to the image's settings, creates the working folder and finds
    /// the command.
    pub(crate) fn prepare(
        init: Rc<Init>,
        output: Rc<Output>,
        boot: &Boot,
        entry: Option<&Entry>,
    ) -> Result<Self, LaunchError> {
        let mut words = command_line(boot, entry).into_iter();
        let name = words.next().ok_or(LaunchError::NoCommand)?;
        let of_image = boot.env.iter().filter_map(|pair| pair.split_once('='));
        let mut env: BTreeMap<_, _> = of_image.map(|(n, v)| (n.to_owned(), v.to_owned())).collect();
        env.extend(entry.into_iter().flat_map(|entry| entry.env.clone()));

        let owner = Owner::of(boot);
        let workdir = match entry.and_then(|entry| entry.workdir.as_ref()) {
            Some(workdir) => workdir.to_path_buf(),
            None => Path::new("/").join(boot.workdir.as_deref().unwrap_or_default()),
        };
        if !workdir.is_dir() {
            fs::create_dir_all(&workdir)
                .and_then(|()| owner.give(fs::File::open(&workdir)?))
                .map_err(|error| LaunchError::Workdir(workdir.clone(), error))?;
        }
        let executable = find(&name, env.get("PATH").map_or("", String::as_str), &workdir)?;
        let confinement = Confinement::new(boot)?;
        let (args, has_mounts) = (words.collect(), boot.has_mounts);
        Ok(Self {
            init,
            output,
            owner,
            env,
            trust: Rc::default(),
            executable,
            name,
            args,
            workdir,
            confinement,
            has_mounts,
        })
    }

    /// Another command, with the same user, folder and environment.
    pub(crate) fn with_command(&self, name: &str, args: &[String]) -> Result<Self, LaunchError> {
        let executable =
            find(name, self.env.get("PATH").map_or("", String::as_str), &self.workdir)?;
        Ok(Self { executable, name: name.to_owned(), args: args.to_owned(), ..self.clone() })
    }

    /// Like `with_command`, for the proxy's own binary under another name.
    pub(crate) fn with_own_binary(&self, name: &str, arg: String) -> Self {
        let executable = "/proc/self/exe".into();
        Self { executable, name: name.to_owned(), args: vec![arg], ..self.clone() }
    }

    /// Starts a process with an empty standard input. All of its output is logged.
    pub(crate) fn start(&self, secrets: &[(String, String)]) -> Result<ExitWatch, LaunchError> {
        let start = || {
            let (empty, _) = self.pipe()?;
            self.spawn(secrets, empty.into(), None)
        };
        start().map_err(|error| self.start_error(error))
    }

    /// Starts a process that talks on its standard input and output.
    pub(crate) fn start_piped(
        &self,
        secrets: &[(String, String)],
    ) -> Result<(ExitWatch, Pipes), LaunchError> {
        let start = || {
            let ((its_stdin, stdin), (stdout, its_stdout)) = (self.pipe()?, self.pipe()?);
            let stream = Pipes {
                stdin: Sender::from_owned_fd(stdin.into())?,
                stdout: Receiver::from_owned_fd(stdout.into())?,
            };
            Ok((self.spawn(secrets, its_stdin.into(), Some(its_stdout))?, stream))
        };
        start().map_err(|error| self.start_error(error))
    }

    fn spawn(
        &self,
        secrets: &[(String, String)],
        stdin: Stdio,
        stdout: Option<io::PipeWriter>,
    ) -> io::Result<ExitWatch> {
        let (log, stderr) = self.pipe()?;
        self.output.tap(Receiver::from_owned_fd(log.into())?);
        let stdout = stdout.map_or_else(|| stderr.try_clone(), Ok)?;
        let mut command = self.confined_command(secrets);
        command.stdin(stdin).stdout(stdout).stderr(stderr);
        Ok(self.init.adopt(&command.spawn()?))
    }

    pub(super) fn confined_command(&self, secrets: &[(String, String)]) -> Command {
        let mut command = self.command();
        command.args(&self.args);
        let Self { env, executable, workdir, .. } = self;
        let trust = self.trust.variables(&trust::Program { env, executable, workdir });
        command.env_clear().envs(env).envs(trust).envs(secrets.iter().cloned());
        self.confinement.clone().apply_to(&mut command);
        command
    }

    pub(crate) fn start_error(&self, error: io::Error) -> LaunchError {
        LaunchError::Start(self.executable.clone(), error)
    }

    fn command(&self) -> Command {
        if self.has_mounts {
            return relaunch::command(&self.executable, &self.name, &self.workdir);
        }
        let mut command = Command::new(&self.executable);
        command.arg0(&self.name).current_dir(&self.workdir);
        command
    }

    /// A pipe that the program's user owns. Only the owner can reopen it, for example as `/dev/stdout`.
    pub(super) fn pipe(&self) -> io::Result<(io::PipeReader, io::PipeWriter)> {
        let (reader, writer) = io::pipe()?;
        self.owner.give(&reader)?;
        Ok((reader, writer))
    }
}

fn command_line(boot: &Boot, entry: Option<&Entry>) -> Vec<String> {
    let args = entry.and_then(|entry| entry.args.as_deref());
    match entry.and_then(|entry| entry.command.as_deref()) {
        Some(command) => [command, args.unwrap_or_default()].concat(),
        None => [&boot.entrypoint, args.unwrap_or(&boot.cmd)].concat(),
    }
}

/// Searches `path` for the command. This runs at the begin, so that a wrong command is reported at
/// once: a stock program does not start until it has work.
fn find(name: &str, path: &str, workdir: &Path) -> Result<PathBuf, LaunchError> {
    let folders = if name.contains('/') { "" } else { path }.split(':');
    let mut error = LaunchError::NotFound(name.to_owned(), path.to_owned());
    for file in folders.map(|folder| workdir.join(folder).join(name)) {
        match fs::metadata(&file) {
            Ok(found) if found.is_file() && found.permissions().mode() & 0o111 != 0 => {
                return Ok(file);
            }
            Ok(_) => error = LaunchError::NotExecutable(file),
            Err(_) => {}
        }
    }
    Err(error)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[test]
    fn args_replace_the_images_cmd_and_command_replaces_its_entrypoint_too() {
        let boot =
            Boot { entrypoint: vec!["entry".into()], cmd: vec!["cmd".into()], ..Boot::default() };
        let line = |command: Value, args: Value| {
            let entry = json!({"name": "t", "program": "stdio", "command": command, "args": args});
            command_line(&boot, Some(&serde_json::from_value(entry).unwrap())).join(" ")
        };
        assert_eq!(line(Value::Null, Value::Null), "entry cmd");
        assert_eq!(line(Value::Null, json!(["a"])), "entry a");
        assert_eq!(line(Value::Null, json!([])), "entry");
        assert_eq!(line(json!(["c"]), Value::Null), "c");
        assert_eq!(line(json!(["c"]), json!(["a"])), "c a");
    }
}
