//! Telling the user, once, that a function keeps being traced or compiled again.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::panic::Location;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Mutex, PoisonError};

use super::{Body, lru};
use crate::{Tensor, TensorSpec, Variable};

/// The trace that brings the note. Training, validation and prediction, each with a short last
/// batch, make six.
const MANY_TRACES: usize = 8;
/// How many functions in a row one line may make that are each called only once.
const MANY_SINGLE_USES: usize = 32;

static NOTES_ARE_ON: AtomicBool = AtomicBool::new(true);

/// How many functions in a row each line has made that were traced for only one call.
static SINGLE_USES: Mutex<BTreeMap<&Location, usize>> = Mutex::new(BTreeMap::new());

/// Whether a [`function`](crate::function) that keeps being traced or compiled again says so on
/// standard error, once. By default it does.
pub fn set_retracing_notes(are_on: bool) {
    NOTES_ARE_ON.store(are_on, Ordering::Relaxed);
}

/// What a trace assumes of its argument.
#[derive(Clone, PartialEq)]
pub(super) struct Form {
    pub(super) layout: String,
    pub(super) specs: Vec<TensorSpec>,
}

/// What one function has cost so far.
pub(super) struct Retracing {
    line: &'static Location<'static>,
    /// The subject and the cure, for a function that the library has made.
    wording: Option<(&'static str, &'static str)>,
    /// The number of traces that count, and the form of the latest.
    traces: Mutex<(usize, Option<Form>)>,
    /// The number of calls, up to 2.
    uses: AtomicUsize,
    is_noted: AtomicBool,
}

impl Retracing {
    #[track_caller]
    pub(super) fn of_caller() -> Self {
        Self {
            line: Location::caller(),
            wording: None,
            traces: Mutex::default(),
            uses: 0.into(),
            is_noted: false.into(),
        }
    }

    pub(super) fn reword(&mut self, subject: &'static str, cure: &'static str) {
        self.wording = Some((subject, cure));
    }

    #[inline]
    pub(super) fn count_use(&self) {
        if self.uses.load(Ordering::Relaxed) < 2 {
            self.uses.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub(super) fn count_trace(&self, form: &Form) {
        let (count, latest) = &mut *self.traces.lock().unwrap_or_else(PoisonError::into_inner);
        *count += 1;
        if let Some(before) = latest.replace(form.clone()).filter(|_| *count == MANY_TRACES) {
            let (change, cure) = diagnose(&before, form);
            self.note(&format!("has been traced {count} times, the last because {change}"), &cure);
        }
    }

    /// A trace that leaves sizes open is still compiled for each. That recurs once there are more
    /// than it keeps.
    #[inline]
    pub(super) fn check_compilations(&self, body: &Body, arguments: &[Tensor]) {
        if body.compilations() > lru::CAPACITY && !self.is_noted.load(Ordering::Relaxed) {
            let tensors = arguments.iter().filter(|x| Variable::of_handle(x).is_none());
            let specs: Vec<_> = tensors.map(|x| x.spec_unchecked().to_string()).collect();
            let trouble = format!(
                "has been compiled for more than the {} shapes that it keeps, and is now given {}",
                lru::CAPACITY,
                specs.join(", ")
            );
            self.note(&trouble, "Pad the argument to a few sizes");
        }
    }

    #[cold]
    fn note(&self, trouble: &str, cure: &str) {
        if self.is_noted.swap(true, Ordering::Relaxed) || !NOTES_ARE_ON.load(Ordering::Relaxed) {
            return;
        }
        let own = format!("the function at {}", self.line);
        let (subject, cure) = self.wording.unwrap_or((&own, cure));
        // Unlike `eprintln!`, this does not panic if nobody is reading.
        let _ = writeln!(
            io::stderr(),
            "tapeflow: {subject} {trouble}. That is slow. {cure}. \
             (`tf::config::set_retracing_notes(false)` hides such notes.)"
        );
    }
}

/// A function that is made anew for each call is traced each time too.
impl Drop for Retracing {
    fn drop(&mut self) {
        let traces = self.traces.get_mut().unwrap_or_else(PoisonError::into_inner).0;
        if traces == 0 || self.wording.is_some() {
            return;
        }
        let mut lines = SINGLE_USES.lock().unwrap_or_else(PoisonError::into_inner);
        let count = lines.entry(self.line).or_default();
        if *count < MANY_SINGLE_USES {
            *count = if *self.uses.get_mut() == 1 { *count + 1 } else { 0 };
            if *count == MANY_SINGLE_USES {
                let trouble = format!("has been made and traced {count} times, for one call each");
                self.note(&trouble, "Make it once, outside the loop, and keep it");
            }
        }
    }
}

/// How the argument has changed, and what to do about that.
fn diagnose(before: &Form, now: &Form) -> (String, String) {
    if before.layout != now.layout {
        let change = "a length, an option, a key or a variable's kind changed in its argument";
        return (change.into(), "Keep to one structure, such as one stacked tensor".into());
    }
    let pairs = || before.specs.iter().zip(&now.specs);
    let Some((index, (old, new))) = pairs().enumerate().find(|(_, (old, new))| old != new) else {
        let change = "other variables of its argument were passed twice, or also captured";
        return (change.into(), "Let it capture the variables that it always uses".into());
    };
    let cure = match pairs().map(|(old, new)| covering(old, new)).collect::<Option<Vec<_>>>() {
        Some(specs) => {
            format!("Add `.input_signature([{}])`, or pad to a few sizes", specs.join(", "))
        }
        None => "Cast and reshape the argument to one dtype and rank".into(),
    };
    (format!("tensor {index} of its argument went from {old} to {new}"), cure)
}

/// The Rust for a spec that both fit, if there is one.
fn covering(a: &TensorSpec, b: &TensorSpec) -> Option<String> {
    let common = |(a, b): (Option<usize>, _)| a.filter(|_| a == b).map_or(-1, |size| size as i64);
    let sizes: Vec<_> = a.shape.iter().zip(b.shape.iter()).map(common).collect();
    (a.dtype == b.dtype && a.shape.rank() == b.shape.rank())
        .then(|| format!("TensorSpec::new(DType::{:?}, {sizes:?})", a.dtype))
}
