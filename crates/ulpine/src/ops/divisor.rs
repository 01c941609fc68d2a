//! Division inside kernels by numbers that the host knows.
//!
//! A GPU has no divider, and takes some twenty dependent instructions. Below 2^31, a multiplication and a shift do
//! (Granlund and Montgomery).

use ulpine_kernel::prelude::*;

use crate::device::Args;

/// What stands in for dividing by some number.
#[derive(Clone, Copy)]
pub(super) struct Reciprocal {
    multiplier: Val<u32>,
    shift: Val<u32>,
}

impl Reciprocal {
    pub(super) fn declare() -> Reciprocal {
        Reciprocal { multiplier: param("multiplier"), shift: param("shift") }
    }

    pub(super) fn push(divisor: usize, args: &mut Args) {
        let divisor = divisor.clamp(1, 1 << 31) as u64;
        let shift = divisor.next_power_of_two().ilog2();
        let multiplier = (((1 << shift) - divisor) << 32) / divisor + 1;
        args.value(multiplier as u32).value(shift);
    }

    /// The quotient of a number below 2^31.
    pub(super) fn times(self, number: Val<u32>) -> Val<u32> {
        (number.mul_high(self.multiplier) + number) >> self.shift
    }
}

/// A 32-bit number with its [`Reciprocal`].
#[derive(Clone, Copy)]
pub(super) struct Divisor {
    pub value: Val<u32>,
    reciprocal: Reciprocal,
}

impl Divisor {
    pub(super) fn declare(name: &'static str) -> Divisor {
        Divisor { value: param(name), reciprocal: Reciprocal::declare() }
    }

    pub(super) fn push(value: usize, args: &mut Args) {
        Reciprocal::push(value, args.value(value as u32));
    }

    /// The quotient and the remainder of a number below 2^31.
    pub(super) fn divide(self, number: Val<u32>) -> [Val<u32>; 2] {
        let quotient = self.reciprocal.times(number);
        [quotient, number - quotient * self.value]
    }

    pub(super) fn either(is_first: Val<bool>, first: Divisor, second: Divisor) -> Divisor {
        let pick = |part: fn(Divisor) -> Val<u32>| select(is_first, part(first), part(second));
        let reciprocal =
            Reciprocal { multiplier: pick(|x| x.reciprocal.multiplier), shift: pick(|x| x.reciprocal.shift) };
        Divisor { value: pick(|x| x.value), reciprocal }
    }
}
