//! What TensorBoard reads.

use super::{GraphDef, TensorProto, messages};

messages! {
    /// A record of an event file, which has one of the last three fields.
    Event {
        1 wall_time: [f64] as (double),
        2 step: [i64] as (int64),
        3 file_version: [Option<String>] as (string, optional),
        4 graph: [Option<GraphDef>] as (message, optional),
        5 summary: [Option<Summary>] as (message, optional),
        7 session_log: [Option<SessionLog>] as (message, optional),
    }

    /// A change in the state of the program that writes the events.
    SessionLog {
        1 status: [i32] as (int32),
    }

    /// What was seen at a step.
    Summary {
        1 values: [Vec<SummaryValue>] as (message, repeated),
    }

    /// A scalar, or else a tensor whose `metadata` says what it is.
    SummaryValue {
        1 tag: [String] as (string),
        2 scalar: [Option<f32>] as (float, optional),
        8 tensor: [Option<TensorProto>] as (message, optional),
        9 metadata: [Option<SummaryMetadata>] as (message, optional),
    }

    /// How to show a tensor.
    SummaryMetadata {
        1 plugin: [Option<PluginData>] as (message, optional),
    }

    /// The part of TensorBoard that shows it.
    PluginData {
        1 name: [String] as (string),
    }
}
