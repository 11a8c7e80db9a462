//! What every layer and builder would otherwise spell out.

/// Defines a builder's setters. After `in part:`, they set the fields of that part of it.
macro_rules! setters {
    (in $part:ident: $($(#[$doc:meta])* $field:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $field(mut self, $field: $type) -> Self {
            self.$part.$field = $field;
            self
        }
    )*};
    ($($(#[$doc:meta])* $field:ident: $type:ty;)*) => {$(
        $(#[$doc])*
        pub fn $field(self, $field: $type) -> Self {
            Self { $field, ..self }
        }
    )*};
}

/// Defines the three setters of each [`WeightOptions`](super::weights::WeightOptions) of a builder.
/// The comment is the initializer's.
macro_rules! weight_setters {
    ($(
        $(#[$doc:meta])*
        $($field:ident).+: $initializer:ident, $regularizer:ident, $constraint:ident;
    )*) => {$(
        $(#[$doc])*
        pub fn $initializer(mut self, initializer: $crate::initializers::Initializer) -> Self {
            self.$($field).+.initializer = initializer;
            self
        }

        /// A [penalty](crate::regularizers) on this weight, which is added to the loss.
        pub fn $regularizer(
            mut self,
            penalty: impl Fn($crate::Tensor) -> $crate::Tensor + Send + Sync + 'static,
        ) -> Self {
            self.$($field).+.regularize(penalty);
            self
        }

        /// A [limit](crate::constraints) on this weight, which holds after each step.
        pub fn $constraint(
            mut self,
            project: impl Fn($crate::Tensor) -> $crate::Tensor + Send + Sync + 'static,
        ) -> Self {
            self.$($field).+.constrain(project);
            self
        }
    )*};
}

/// Defines `forward` as the layer's `call`, for a layer that is the same in training.
macro_rules! forward_is_call {
    () => {
        #[track_caller]
        fn forward(&self, x: $crate::Tensor, _: $crate::layers::Mode) -> $crate::Tensor {
            self.call(x)
        }
    };
}

/// Defines `forward_masked` for a layer that keeps the steps, and has no use for their mask.
macro_rules! passes_masks_on {
    () => {
        #[track_caller]
        fn forward_masked(
            &self,
            x: $crate::Tensor,
            mask: Option<$crate::Tensor>,
            mode: $crate::layers::Mode,
        ) -> ($crate::Tensor, Option<$crate::Tensor>) {
            (self.forward(x, mode), mask)
        }
    };
}

pub(super) use {forward_is_call, passes_masks_on, setters, weight_setters};
