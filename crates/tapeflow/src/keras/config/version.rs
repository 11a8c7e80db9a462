//! The release of Keras that wrote a file. Where releases differ, a model behaves as in its own.

use crate::Result;
use crate::engine::error::{ensure, error};

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Version(u32, u32);

impl Version {
    /// The last release that passes masks through recurrent layers, as ours do.
    pub(crate) const OF_OUR_LAYERS: Self = Self(3, 15);

    pub(crate) fn parse(text: &str) -> Result<Self> {
        let mut numbers = text.split('.').map(|part| part.parse().ok());
        let (Some(Some(major)), Some(Some(minor))) = (numbers.next(), numbers.next()) else {
            return Err(error!(Damaged, "{text:?} is not a version of Keras"));
        };
        ensure!(matches!(major, 2 | 3), Unsupported, "the file is of Keras {major}, not 2 or 3");
        Ok(Self(major, minor))
    }

    pub(crate) fn is_keras_2(self) -> bool {
        self.0 == 2
    }

    /// Whether the outputs of a recurrent layer, or of `TimeDistributed`, keep their mask.
    pub(crate) fn keeps_masks_of_sequences(self) -> bool {
        self <= Self::OF_OUR_LAYERS
    }

    /// Whether a call's own `training` argument counts. Early releases of Keras 3 record its
    /// default in every call, and replace it with the model's.
    pub(crate) fn heeds_recorded_mode(self) -> bool {
        self.is_keras_2() || self >= Self(3, 16)
    }

    /// Whether `RandomCrop` crops outside training too.
    pub(crate) fn always_crops(self) -> bool {
        self < Self(3, 8)
    }

    /// Whether a product or an extreme of several inputs leaves out those that are masked.
    pub(crate) fn merges_by_masks(self) -> bool {
        self >= Self(3, 4)
    }
}

impl std::fmt::Display for Version {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}.{}.0", self.0, self.1)
    }
}
