//! The kernel for a vector times a matrix, which spreads one order over its threads differently in each layout.

use ulpine::{Determinism, Matmul, bf16};

use super::problem::{Problem, Size, labelled};
use super::runs::Run;
use crate::support::{Placed, Placement, Real};
use crate::{Checked, Context, Need, Stop, Suite, check};

/// Enough outputs for a thread to take several, few enough for two launches, and enough strands for a thread to take
/// several. In the last, B holds the vectors. Each K ends in a part of a run.
const SIZES: [Size; 4] = [[1, 2048, 523], [2, 8, 20003], [1, 65537, 75], [1030, 2, 523]];

pub(super) fn declare(suite: &mut Suite) {
    suite.cases("Vectors/float32", labelled(SIZES), in_each_layout::<f32>);
    suite.cases("Vectors/float64", labelled(SIZES), in_each_layout::<f64>);
    suite.cases("Vectors/bfloat16", labelled(SIZES), in_each_layout::<bf16>);
    suite.cases("Vectors/extremes", labelled([[6, 40, 300], [6, 4, 20003], [6, 5501, 300]]), extremes);
    suite.cases("Vectors/panels/float32", labelled([[1, 256, 8192]]), in_panels::<f32>).requires(Need::Gpu);
    // Here a thread has several strands, and there are still two launches.
    suite.cases("Vectors/panels/bfloat16", labelled([[3, 1403, 4100]]), in_panels::<bf16>).requires(Need::Gpu);
}

fn in_each_layout<T: Real>(context: &Context, &size: &Size) -> Checked {
    agree(context, &Problem::<T>::normal(1, size))
}

/// Rows that are zero, that underflow, that overflow in one order alone, and that hold Inf and NaN.
fn extremes(context: &Context, &size: &Size) -> Checked {
    let Problem { mut a, mut b, .. } = Problem::<f32>::normal(2, size);
    a.row_mut(0).fill(0.0);
    a.row_mut(1).mapv_inplace(|value| value * 1e-42);
    for (k, sign) in [(2, 1.0), (3, -1.0), (4, 1.0), (5, 1.0), (6, -1.0)] {
        a[(2, k)] = sign * 3e38;
        a[(3, k + 1)] = -sign * 3e38;
        b.row_mut(k).fill(1.0);
    }
    (a[(4, 290)], a[(5, 17)], b[(100, 1)]) = (f32::INFINITY, f32::NAN, f32::NAN);
    agree(context, &Problem::new(a, b))
}

/// With no scratch memory to spare, a product that takes two launches is cut into panels, and has the same bits.
fn in_panels<T: Real>(context: &Context, &[m, n, k]: &Size) -> Checked {
    let (device, call) = (&context.device, Matmul::new().determinism(Determinism::Off).kernel("vectors"));
    let problem = Problem::<T>::normal(3, [m, n, k]);
    let [a, b] = problem.place(device, [Placement::RowMajor; 2])?;
    let run = |call| Run::of(call, &a.view(), &b.view(), Placed::poisoned(device, &[m, n], Placement::RowMajor)?);
    let tight = call.clone().scratch_budget(0);
    let (whole, cut) = (run(&call)?, run(&tight)?);
    let [all, some] = [&whole, &cut].map(|run| run.how.scratch_bytes);
    check!(some < all, "a panel took {some} bytes; expected fewer than the whole product's {all}");
    problem.judge(&whole.values, &whole.how).and_then(|()| cut.same_as(&whole))
}

fn agree<T: Real>(context: &Context, problem: &Problem<T>) -> Checked {
    let (device, [m, n, _]) = (&context.device, problem.size());
    if device.queue().is_none() {
        return problem.verify(context).map(drop);
    }
    let (call, mut first) = (Matmul::new().determinism(Determinism::Off).kernel("vectors"), None);
    let alike =
        [Placement::RowMajor, Placement::Transposed, Placement::Misaligned, Placement::Reversed].map(|each| [each; 2]);
    // A large product first copies strided vectors: those of A in the last, and those of B in the first.
    for placements in alike.into_iter().chain([[Placement::Reversed, Placement::Transposed]]) {
        let [a, b] = problem.place(device, placements)?;
        let run = Run::of(&call, &a.view(), &b.view(), Placed::poisoned(device, &[m, n], Placement::RowMajor)?)?;
        let judged =
            problem.judge(&run.values, &run.how).and_then(|()| first.iter().try_for_each(|first| run.same_as(first)));
        judged.map_err(|stop: Stop| stop.at(format_args!("{} by {}", placements[0], placements[1])))?;
        first = Some(run);
    }
    Ok(())
}
