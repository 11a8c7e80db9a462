//! What declarations are made of.

use std::fmt;

/// A word, and a number where a shader has several of a kind.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Name(pub(crate) &'static str, pub(crate) Option<usize>);

impl From<&'static str> for Name {
    fn from(word: &'static str) -> Self {
        Self(word, None)
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)?;
        self.1.map_or(Ok(()), |number| write!(f, "{number}"))
    }
}

/// How many neighbouring elements are read or written at once. Positions count such units.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Grain {
    Single = 1,
    /// A card reaches its memory's full rate only with loads of 16 bytes.
    Quad = 4,
}

impl Grain {
    pub(crate) fn quad_if(fits: bool) -> Self {
        if fits { Self::Quad } else { Self::Single }
    }

    /// The WGSL type of a unit of `scalar`s.
    pub(super) fn of(self, scalar: &str) -> String {
        match self {
            Self::Single => scalar.to_owned(),
            Self::Quad => format!("vec4<{scalar}>"),
        }
    }
}
