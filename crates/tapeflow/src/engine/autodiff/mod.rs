//! Differentiation. Nothing here knows any mathematics: the rules belong to the ops.

mod accumulator;
mod backward;
mod call;
mod capture;
mod clock;
mod custom;
mod forward;
mod jacobian;
mod lineage;
mod log;
mod overrides;
mod recompute;
mod recorder;
mod records;
mod reroute;
mod residuals;
mod sources;
mod symbolic;
mod tangents;
mod tape;

pub use accumulator::ForwardAccumulator;
pub(crate) use call::Derived;
pub(crate) use capture::CaptureWatch;
pub(crate) use clock::now;
pub use custom::custom_gradient;
pub(crate) use forward::{Dual, is_accumulating, with_tangents};
pub use jacobian::{hessian, hessian_vector_product};
pub(crate) use lineage::{Lineage, Marks, ThreadWatch};
pub use overrides::override_gradient;
pub(crate) use overrides::{Override, is_overriding, overridden};
pub use recompute::recompute_grad;
pub(crate) use recorder::{
    Pending, Recorder, is_taping, note_access, note_alias, note_read, shutting_out_tapes,
    without_recording,
};
pub(crate) use reroute::{Reroute, Rule};
pub(crate) use residuals::Residuals;
pub use sources::{Answers, OrNone, OrZeros, Sources, or_none, or_zeros};
pub use symbolic::gradients;
pub(crate) use tangents::push_forward;
pub use tape::{GradientTape, Paused, Persistent, Plain};
pub(crate) use tape::{pull_back, pull_back_some, transposed};
