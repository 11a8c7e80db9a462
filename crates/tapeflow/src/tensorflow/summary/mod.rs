//! Event files, for TensorBoard to show.
//!
//! ```
//! use tapeflow::{self as tf, Tensor, Variable, summary::Writer};
//!
//! # let logs = tempfile::tempdir().unwrap();
//! let (writer, steps) = (Writer::new(&logs)?, Variable::new(0i64)?);
//! let step = tf::function(|x: Tensor| {
//!     writer.scalar("mean", tf::reduce_mean(&x, ..), &steps)?;
//!     writer.histogram("values", &x, &steps)?;
//!     steps.assign_add(1)
//! });
//!
//! let x = tf::constant([1.0, 2.0, 6.0]);
//! writer.function_graph(&step, x.clone())?;
//! step.call(x)?;
//! # Ok::<(), tf::Error>(())
//! ```

mod drawing;
mod file;
mod op;

use std::path::Path;

use crate::engine::graph::apply_effect;
use crate::{Function, Graph, IntoTensor, Result, Traceable};
use file::EventFile;
use op::{Kind, WriteSummary};

/// Writes the summaries of one run. A clone shares the file.
///
/// A summary is an effect, as an assignment is: a traced function writes it at every call, so there
/// `step` should be a tensor or a variable. Each is in the file when its call returns.
#[derive(Debug, Clone)]
pub struct Writer(EventFile);

impl Writer {
    /// Starts a new event file in `folder`, which is made if need be. TensorBoard shows all the
    /// files of a folder as one run. Among [several ranks](crate::distribute), only the first
    /// writes.
    pub fn new(folder: impl AsRef<Path>) -> Result<Self> {
        EventFile::create(folder.as_ref()).map(Self)
    }

    /// Adds a point to the curve called `name`. TensorBoard keeps it as an `f32`.
    #[track_caller]
    pub fn scalar(&self, name: &str, value: impl IntoTensor, step: impl IntoTensor) -> Result<()> {
        self.write(Kind::Scalar, name, value, step)
    }

    /// Adds how `values` fall into 30 buckets. A NaN or an infinity is not counted.
    #[track_caller]
    pub fn histogram(
        &self,
        name: &str,
        values: impl IntoTensor,
        step: impl IntoTensor,
    ) -> Result<()> {
        self.write(Kind::Histogram, name, values, step)
    }

    /// Adds `images` of shape `[count, height, width, channels]`, with 1 to 4 channels: grey or
    /// RGB, and then alpha. They are `u8`, or floats that are clipped to between 0 and 1.
    #[track_caller]
    pub fn image(&self, name: &str, images: impl IntoTensor, step: impl IntoTensor) -> Result<()> {
        self.write(Kind::Image, name, images, step)
    }

    /// Adds the graph that `function` traces for `argument`, without running it. TensorBoard shows
    /// one graph for each run.
    pub fn function_graph<A: Traceable, R: Traceable>(
        &self,
        function: &Function<A, R>,
        argument: A,
    ) -> Result<()> {
        let drawn = function.inspect(argument, drawing::of_body)?;
        self.0.append(|log| log.graph(drawn))
    }

    /// As [`function_graph`](Self::function_graph), for a session's graph.
    pub fn graph(&self, graph: &Graph) -> Result<()> {
        self.0.append(|log| log.graph(drawing::of_nodes(&graph.nodes())))
    }

    /// Has TensorBoard forget the summaries that the folder holds for `step` and later ones. Call
    /// it when a run goes on from a checkpoint, so that the steps which were lost are not shown.
    pub fn forget_from(&self, step: u64) -> Result<()> {
        self.0.append(|log| log.restart(step.try_into().unwrap_or(i64::MAX)))
    }

    #[track_caller]
    fn write(
        &self,
        kind: Kind,
        name: &str,
        value: impl IntoTensor,
        step: impl IntoTensor,
    ) -> Result<()> {
        let op = WriteSummary { file: self.0.clone(), kind, name: name.to_owned() };
        apply_effect(op, [value.into_tensor(), step.into_tensor()].into())
    }
}
