//! Traced functions, control flow, sessions, and the forms of derivative that are built on them.

mod control;
mod derivatives;
mod functions;
mod profiles;
mod programs;
mod scale;
mod sessions;

use tapeflow_tests::prelude;
