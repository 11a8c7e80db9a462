//! The usual contents of a record.

use std::collections::BTreeMap;

use super::{BytesList, messages};

messages! {
    /// Named lists, for writing. The module `example` reads them.
    Example {
        1 features: [Option<Features>] as (message, optional),
    }

    /// The lists of an [`Example`].
    Features {
        1 by_name: [BTreeMap<String, Feature>] as (btree_map = "string, message"),
    }

    /// One of these lists.
    Feature {
        1 strings: [Option<BytesList>] as (message, optional),
        2 floats: [Option<FloatList>] as (message, optional),
        3 integers: [Option<Int64List>] as (message, optional),
    }

    /// The floats of a [`Feature`].
    FloatList {
        1 values: [Vec<f32>] as (float, repeated),
    }

    /// The integers of a [`Feature`].
    Int64List {
        1 values: [Vec<i64>] as (int64, repeated),
    }
}
