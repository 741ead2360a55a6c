//! A progress bar for each image that is being fetched, and a spinner for each install. Nothing is
//! drawn unless standard error is a terminal.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use parking_lot::Mutex;
use purser_daemon::PullObserver;

use crate::logging::{BARS, printable};

const TEMPLATE: &str = "{msg} [{wide_bar}] {bytes} of {total_bytes}, {eta} left";
const SPINNER: &str = "{spinner} {elapsed} {wide_msg}";

/// With a total of 0 it is a spinner. It disappears when it is dropped.
pub(crate) fn bar(image: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(if total == 0 { SPINNER } else { TEMPLATE })
        .expect("the template is valid")
        .progress_chars("=> ");
    let bar = ProgressBar::new(total).with_style(style).with_finish(ProgressFinish::AndClear);
    let bar = BARS.add(bar.with_message(printable(image).to_string()));
    if total == 0 && !bar.is_hidden() {
        bar.enable_steady_tick(Duration::from_millis(100));
    }
    bar
}

pub(super) fn observer() -> PullObserver {
    let bars = Mutex::new(HashMap::new());
    Arc::new(move |image, progress| {
        let mut bars = bars.lock();
        let Some((done, total)) = progress else {
            return drop(bars.remove(image).inspect(ProgressBar::finish_and_clear));
        };
        let bar = bars.entry(image.clone()).or_insert_with(|| bar(&image.to_string(), total));
        bar.set_length(total);
        bar.set_position(done);
    })
}
