//! Logging a fit for TensorBoard, laid out as Keras does it.

use std::path::PathBuf;

use super::progress_bar::say;
use crate::engine::device::on_host;
use crate::summary::Writer;
use crate::train::callback::Callback;
use crate::train::measures::{Measures, VALIDATION};
use crate::train::run::Run;
use crate::{Result, Tensor};

/// Writes each epoch's measures as `epoch_NAME`, each step's loss as `batch_loss`, and the step's
/// graph. They go to the runs `train` and `validation` in a folder.
///
/// TensorBoard is told to forget what the folder holds beyond the step that the fit starts from,
/// so the steps that a crash has lost are not shown. A log that can no longer be written is given
/// up with a note, since the training is worth more.
#[derive(Debug)]
pub struct TensorBoard {
    folder: PathBuf,
    has_histograms: bool,
    train: Option<Writer>,
    validation: Option<Writer>,
    /// An epoch is written once its checkpoint has been. TensorBoard forgets by one number for a
    /// whole run, which cannot count both steps and epochs.
    ended: Option<Epoch>,
}

#[derive(Debug)]
struct Epoch {
    number: u64,
    measures: Measures,
    weights: Vec<(String, Tensor)>,
}

impl TensorBoard {
    /// Writes under `folder`. Give each experiment its own.
    pub fn new(folder: impl Into<PathBuf>) -> Self {
        let folder = folder.into();
        Self { folder, has_histograms: false, train: None, validation: None, ended: None }
    }

    /// Whether to write a histogram of each trained weight after each epoch. By default, false.
    #[must_use]
    pub fn histograms(self, has_histograms: bool) -> Self {
        Self { has_histograms, ..self }
    }

    fn write_epoch(&mut self) {
        let Some(Epoch { number, measures, weights }) = self.ended.take() else { return };
        for (name, value) in measures.iter() {
            let (log, name) = match name.strip_prefix(VALIDATION) {
                Some(name) if self.validation.is_some() => (&mut self.validation, name),
                _ => (&mut self.train, name),
            };
            write(log, |writer| writer.scalar(&format!("epoch_{name}"), value, number));
        }
        for (path, weight) in weights {
            write(&mut self.train, |log| log.histogram(&format!("weights/{path}"), weight, number));
        }
    }
}

fn write(log: &mut Option<Writer>, body: impl FnOnce(&Writer) -> Result<()>) {
    if let Some(Err(error)) = log.as_ref().map(|writer| on_host(|| body(writer))) {
        say(format_args!("note: the training goes on without its log: {error:#}"));
        *log = None;
    }
}

impl Callback for TensorBoard {
    fn on_start(&mut self, run: &mut Run) -> Result<()> {
        let open = |name, done: usize| {
            let writer = Writer::new(self.folder.join(name))?;
            writer.forget_from(done as u64 + 1).map(|()| writer)
        };
        self.train = Some(open("train", run.steps_done())?);
        self.validation =
            run.has_validation.then(|| open("validation", run.epochs_done())).transpose()?;
        Ok(())
    }

    fn draw(&mut self, draw: &dyn Fn(&Writer) -> Result<()>) {
        // A step that cannot be traced reports that itself, when it is taken.
        let _ = self.train.as_ref().map(draw);
    }

    fn on_epoch_start(&mut self, _: &mut Run) -> Result<()> {
        self.write_epoch();
        Ok(())
    }

    fn on_step_end(&mut self, run: &mut Run) -> Result<()> {
        if let Ok(loss) = run.step_measures().get("loss") {
            write(&mut self.train, |log| log.scalar("batch_loss", loss, run.steps_done() as u64));
        }
        Ok(())
    }

    fn on_epoch_end(&mut self, run: &mut Run) -> Result<()> {
        let mut weights = if self.has_histograms { run.model.named_variables() } else { vec![] };
        weights.retain(|(_, weight)| weight.dtype().is_floating() && run.trains(weight));
        let weights = weights.into_iter().map(|(path, weight)| (path, weight.snapshot())).collect();
        self.ended =
            Some(Epoch { number: run.epochs_done() as u64, measures: run.measures(), weights });
        Ok(())
    }

    fn on_end(&mut self, run: &mut Run) -> Result<()> {
        if run.progress.epoch == run.settled_epochs {
            self.write_epoch();
        }
        self.ended = None;
        Ok(())
    }
}
