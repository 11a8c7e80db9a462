//! Traced functions, control flow, sessions, and the forms of derivative that are built on them.

mod aliases;
mod arguments;
mod batching;
mod calls;
mod control;
mod derivatives;
mod freezing;
mod functions;
mod growth;
mod profiles;
mod programs;
mod retracing;
mod scale;
mod sessions;

use tapeflow_tests::prelude;
