//! A stock program's secrets, which it finds in its environment and in files.
//!
//! Such a program caches its tokens and refreshes them on timers. So the proxy freezes it while
//! another container may hold the secrets, and restarts it if the values have changed meanwhile.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use futures_util::future::LocalBoxFuture;
use purser_wire::payload::Failure;
use purser_wire::payload::adapter::SecretSpec;
use purser_wire::payload::secret::{Mode, Secret, Values};

use super::copy::CopyFile;
use super::files::{SecretFile, Watcher, open_all};
use crate::file::MAX_FILE;
use crate::files::{Ending, Files, Saver};
use crate::output::Output;
use crate::process::{Init, Launch, Owner};
use crate::program::{Holder, secret_failure};

/// The kernel's limit on one variable, with its name.
const MAX_VARIABLE: usize = 128 << 10;

/// How long, in milliseconds, a program is thawed for on each retry if it was frozen halfway
/// through saving a token. The sum is well below the time limit of a last checkpoint.
const RETRY_DELAYS: [u64; 5] = [20, 40, 80, 160, 320];

/// How long a slow volume can delay a collect or a stop.
const SAVE_TIME: Duration = Duration::from_secs(2);

struct DeclaredSecret {
    name: String,
    mode: Mode,
    env: Option<String>,
    file: Option<SecretFile>,
    copy: Option<CopyFile>,
}

pub(super) struct Secrets {
    init: Rc<Init>,
    output: Rc<Output>,
    saver: Saver,
    specs: Vec<DeclaredSecret>,
    watcher: Option<Watcher>,
    /// What the program is last known to hold.
    held: RefCell<Values>,
    /// The feed that has not been collected yet.
    uncollected: RefCell<Option<Values>>,
    /// Incremented whenever the proxy ends all processes, to feed other values or to sleep.
    generation: Cell<u64>,
    frozen: Cell<bool>,
}

impl Secrets {
    pub(super) fn new(
        launch: &Launch,
        files: &Files,
        specs: &BTreeMap<String, SecretSpec>,
    ) -> Result<Rc<Self>, Failure> {
        let (mut opened, watcher) = open_all(specs, files, launch.owner)?;
        let specs = specs
            .iter()
            .map(|(name, spec)| DeclaredSecret::new(name, spec, opened.remove(name), launch.owner));
        let secrets = Rc::new(Self {
            init: launch.init.clone(),
            output: launch.output.clone(),
            saver: files.take_saver(),
            specs: specs.collect::<Result<_, _>>()?,
            watcher,
            held: RefCell::default(),
            uncollected: RefCell::default(),
            generation: Cell::new(0),
            frozen: Cell::new(false),
        });
        let files = secrets.clone();
        launch.output.also_hide(move || files.readable());
        Ok(secrets)
    }

    pub(super) fn generation(&self) -> u64 {
        self.generation.get()
    }

    /// The variables for a new process. `None` after a feed that failed halfway.
    pub(super) fn environment(&self) -> Option<Vec<(String, String)>> {
        let held = self.held.borrow();
        let variable = |spec: &DeclaredSecret| {
            Some((spec.env.clone()?, held.get(&spec.name)?.expose_text().into()))
        };
        (held.len() == self.specs.len()).then(|| self.specs.iter().filter_map(variable).collect())
    }

    fn rotating(&self) -> impl Iterator<Item = Result<(String, Secret), Failure>> {
        let specs = self.specs.iter().filter(|spec| spec.mode == Mode::Rotating);
        specs.filter_map(|spec| Some((&spec.name, spec.file.as_ref()?))).map(|(name, file)| {
            let failure =
                |why| secret_failure(name, format!("cannot be collected: {} {why}", file.path));
            Ok((name.clone(), file.read().map_err(failure)?))
        })
    }

    async fn replace(&self, values: &Values) -> Result<(), Failure> {
        let specs = || self.specs.iter().filter_map(|spec| Some((spec, values.get(&spec.name)?)));
        specs().try_for_each(|(spec, value)| spec.check_fits(value))?;
        self.generation.update(|generation| generation + 1);
        self.held.take();
        self.uncollected.take();
        // Kill a frozen program at once: it has finished its work, and a caller is waiting for the
        // restart.
        if self.frozen.get() {
            self.init.kill_all().await;
        } else {
            self.init.end_all().await;
        }
        for (spec, value) in specs() {
            let (path, written) = match (&spec.file, &spec.copy) {
                (Some(file), _) => (&file.path, file.write(value)),
                (_, Some(copy)) => (&copy.path, copy.write(value)),
                _ => continue,
            };
            written.map_err(|error| {
                secret_failure(&spec.name, format!("cannot be put in {path}: {error}"))
            })?;
        }
        self.held.replace(values.clone());
        Ok(())
    }

    async fn save(&self, ending: Ending) {
        let late = "purser: the volume is slow, so some files beside the login are not saved yet";
        let saved = tokio::time::timeout(SAVE_TIME, self.saver.save(ending)).await;
        for line in saved.unwrap_or_else(|_| vec![late.into()]) {
            self.output.print(line.as_bytes());
        }
    }

    /// Freezes the program and reads its files. If one is half written, thaws the program and
    /// retries.
    async fn freeze_and_read(self: &Rc<Self>) -> Result<Values, Failure> {
        for delay in RETRY_DELAYS.map(Duration::from_millis) {
            self.clone().freeze().await;
            let values: Result<_, _> = self.rotating().collect();
            if values.is_ok() || self.uncollected.borrow().is_none() || !self.init.reap() {
                return values;
            }
            self.thaw();
            tokio::time::sleep(delay).await;
        }
        self.clone().freeze().await;
        self.rotating().collect()
    }
}

impl Holder for Secrets {
    fn feed(self: Rc<Self>, values: Values) -> LocalBoxFuture<'static, Result<(), Failure>> {
        Box::pin(async move {
            // If the uncollected feed is sent again, keep what the program has rotated since.
            let is_repeat = self.uncollected.borrow().as_ref() == Some(&values);
            if !is_repeat && *self.held.borrow() != values {
                self.replace(&values).await?;
            }
            self.uncollected.replace(Some(values));
            Ok(())
        })
    }

    fn collect(self: Rc<Self>) -> LocalBoxFuture<'static, Result<Values, Failure>> {
        Box::pin(async move {
            let values = self.freeze_and_read().await?;
            self.save(if self.init.was_killed() { Ending::CutOff } else { Ending::Finished }).await;
            self.uncollected.take();
            Ok(values)
        })
    }

    fn last_values(self: Rc<Self>) -> LocalBoxFuture<'static, Values> {
        Box::pin(async move { self.freeze_and_read().await.unwrap_or_else(|_| self.readable()) })
    }

    fn variables(&self) -> Vec<(String, String)> {
        self.environment().unwrap_or_default()
    }

    fn readable(&self) -> Values {
        self.rotating().flatten().collect()
    }

    fn read_copy(&self, name: &[u8]) -> Option<String> {
        self.specs.iter().find(|spec| spec.name.as_bytes() == name)?.copy.as_ref()?.read().ok()
    }

    fn save_files(self: Rc<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move { self.save(Ending::CutOff).await })
    }

    fn freeze(self: Rc<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            if !self.frozen.replace(true) {
                self.init.freeze().await;
            }
        })
    }

    fn thaw(&self) {
        if self.frozen.take() {
            self.init.thaw();
        }
    }

    fn sleep(self: Rc<Self>) -> LocalBoxFuture<'static, bool> {
        Box::pin(async move {
            self.generation.update(|generation| generation + 1);
            self.init.end_all().await;
            self.save(Ending::CutOff).await;
            if self.frozen.get() {
                // The program may have changed its files as it exited, so the next feed must write
                // them.
                self.held.take();
            }
            true
        })
    }

    fn rotated(&self) -> Values {
        let mut held = self.held.borrow_mut();
        let mut values = self.readable();
        values.retain(|name, value| held.get(name).is_some_and(|held| held != value));
        held.extend(values.clone());
        values
    }

    fn written(self: Rc<Self>) -> LocalBoxFuture<'static, ()> {
        Box::pin(async move {
            match &self.watcher {
                Some(watcher) if watcher.written().await.is_ok() => {}
                _ => std::future::pending().await,
            }
        })
    }

    fn take_written(&self) -> bool {
        self.watcher.as_ref().is_some_and(Watcher::take_written)
    }
}

impl DeclaredSecret {
    fn new(
        name: &str,
        spec: &SecretSpec,
        file: Option<SecretFile>,
        owner: Owner,
    ) -> Result<Self, Failure> {
        if spec.mode == Mode::Rotating && (spec.env.is_some() || file.is_none()) {
            return Err(secret_failure(name, "rotates, so it needs a `file` and no `env`"));
        }
        let copy = spec.file.as_ref().filter(|_| spec.is_copy).map(|path| {
            let failure = |error| secret_failure(name, format!("cannot use {path}: {error}"));
            CopyFile::open(path, owner).map_err(failure)
        });
        Ok(Self {
            name: name.into(),
            mode: spec.mode,
            env: spec.env.clone(),
            file,
            copy: copy.transpose()?,
        })
    }

    fn check_fits(&self, value: &Secret) -> Result<(), Failure> {
        let text = value.expose_text();
        let fits =
            |env: &String| env.len() + text.len() + 2 <= MAX_VARIABLE && !text.contains('\0');
        let problem = if !self.env.as_ref().is_none_or(fits) {
            "is too large for a variable, or holds a NUL; use `file`".into()
        } else if self.mode == Mode::Rotating && text.len() > MAX_FILE {
            format!("is larger than the {} MiB that can be collected", MAX_FILE >> 20)
        } else {
            return Ok(());
        };
        Err(secret_failure(&self.name, problem))
    }
}
