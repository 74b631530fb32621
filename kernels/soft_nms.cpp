#include "host.h"
#include "soft_nms.h"

struct Candidate {
  Box box;
  A score;
  i64 index;
};

// Whether a box with this score comes first. NaN beats every number, as in PyTorch's sort.
INLINE bool beats(A score, A other) { return score > other || (score != score && other == other); }

// The candidates keep their order, so the first of equal scores wins.
KERNEL(soft_nms_greedy, SoftNmsArgs) {
  std::vector<Candidate> candidates;
  i64 best = 0;
  for (i64 index = 0; index < a.length; ++index) {
    candidates.push_back({load_box(a.boxes, index), a.scores[index], index});
    if (beats(a.scores[index], a.scores[best])) best = index;
  }
  for (i64 step = 0; !candidates.empty(); ++step) {
    Candidate taken = candidates[best];
    a.order[step] = taken.index;
    a.scores[taken.index] = taken.score;
    i64 left = best = 0;
    for (Candidate candidate : candidates) {
      if (candidate.index == taken.index) continue;
      candidate.score *= decay(a, iou(taken.box, candidate.box));
      if (candidate.score < A(a.min_score)) continue;
      candidates[left] = candidate;
      if (beats(candidate.score, candidates[best].score)) best = left;
      ++left;
    }
    candidates.resize(left);
  }
}
