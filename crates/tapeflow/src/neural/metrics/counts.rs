//! What precision, recall and IoU follow from.

/// The total weights of the places where one class is predicted, is true, and is both.
#[derive(Clone, Copy, Default)]
pub(super) struct Counts {
    pub(super) predicted: f64,
    pub(super) actual: f64,
    pub(super) both: f64,
}

impl Counts {
    /// Those of each class, from sums that hold all the classes' first count, and so on.
    pub(super) fn of_each(sums: &[f64]) -> Vec<Self> {
        let classes = sums.len() / 3;
        let of = |class| {
            let [predicted, actual, both] = [0, 1, 2].map(|kind| sums[kind * classes + class]);
            Self { predicted, actual, both }
        };
        (0..classes).map(of).collect()
    }

    pub(super) fn plus(self, other: &Self) -> Self {
        Self {
            predicted: self.predicted + other.predicted,
            actual: self.actual + other.actual,
            both: self.both + other.both,
        }
    }

    pub(super) fn union(&self) -> f64 {
        self.predicted + self.actual - self.both
    }
}
