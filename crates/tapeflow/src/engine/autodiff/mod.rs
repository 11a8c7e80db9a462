//! Differentiation. Nothing here knows any mathematics: the rules belong to the ops.

mod backward;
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
mod sources;
mod symbolic;
mod tape;
mod trail;

pub(crate) use capture::CaptureWatch;
pub use custom::custom_gradient;
pub use forward::ForwardAccumulator;
pub use jacobian::{hessian, hessian_vector_product};
pub(crate) use lineage::{Lineage, Marks, ThreadWatch};
pub use overrides::override_gradient;
pub(crate) use overrides::{Override, is_overriding, overridden};
pub use recompute::recompute_grad;
pub(crate) use recorder::{
    Pending, Recorder, any_tape_follows, is_recording, note_access, note_alias, note_read,
    shutting_out_tapes, without_recording,
};
pub(crate) use reroute::{Reroute, Rule};
pub use sources::{Answers, OrNone, OrZeros, Sources, or_none, or_zeros};
pub use symbolic::gradients;
pub use tape::{GradientTape, Paused, Persistent, Plain};
pub(crate) use tape::{pull_back, transposed};
pub(crate) use trail::{ForwardOp, Retrace, Trail, pull_back_some};
