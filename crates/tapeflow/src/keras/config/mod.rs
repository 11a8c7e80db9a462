//! A model's description: JSON, and what it says about layers and their connections.

pub(super) mod json;
pub(super) mod options;
pub(super) mod topology;
pub(super) mod version;
