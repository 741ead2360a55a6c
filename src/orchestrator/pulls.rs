//! A progress bar for each image that is being fetched. Nothing is drawn unless standard error is
//! a terminal.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use indicatif::{ProgressBar, ProgressStyle};
use purser_daemon::PullObserver;

use crate::logging::{BARS, printable};

const TEMPLATE: &str = "{msg} [{wide_bar}] {bytes} of {total_bytes}, {eta} left";

pub(crate) fn bar(image: &str, total: u64) -> ProgressBar {
    let style = ProgressStyle::with_template(TEMPLATE)
        .expect("the template is valid")
        .progress_chars("=> ");
    BARS.add(ProgressBar::new(total).with_style(style).with_message(printable(image).to_string()))
}

pub(super) fn observer() -> PullObserver {
    let bars = RefCell::new(HashMap::new());
    Rc::new(move |image, progress| {
        let mut bars = bars.borrow_mut();
        let Some((done, total)) = progress else {
            return drop(bars.remove(image).inspect(ProgressBar::finish_and_clear));
        };
        let bar = bars.entry(image.clone()).or_insert_with(|| bar(&image.to_string(), total));
        bar.set_length(total);
        bar.set_position(done);
    })
}
