#pragma once

// What train_gpt learns without --data. It is short enough to be learnt almost by heart.
inline constexpr char kStory[] = R"(The Floor of the Harbour Hall

The town by the harbour built a new hall, and the council wanted a picture of the sea
on its floor. They sent for an old woman who had laid floors all her life. She walked
from one wall to the other, counting her steps, and said that the picture would take
a million small stones, and that one pair of hands would need eleven years to lay them.

The council did not have eleven years. The fleet would be home in the autumn, and there
was to be a dance. So the old woman sent for her four pupils. She drew the whole sea on
one sheet of paper, with its waves and its boats and a great blue fish in the middle.
Then she took a piece of string, rubbed it with chalk, and cut the floor into four parts.

"Each of you has a corner," she said, "and each of you has the same drawing. Lay your
own stones and leave the others alone. When you have finished, nobody must be able to
tell where the string lay."

On the first day the pupils did a great deal of walking. The first pupil wanted to know
how dark the water was on the other side of the line, so he carried all his stones across
the hall to compare them. The second pupil did the same, and so did the third. By evening
every stone had crossed the floor twice, and hardly one had been laid.

"Stones are heavy and words are light," said the old woman. "Do not carry the sea to your
neighbour. Ask yourself what she needs to know, and tell her only that."

On the second day they stayed in their corners. When they needed the darkest blue in the
hall, each found the darkest in one corner and called out its number, and the darkest of
the four was the darkest of all. When they needed to know how many stones were left, each
counted one heap, and they added the four counts. The work went four times as fast.

On the third day the youngest pupil made a mistake. She was asked for the usual weight of
a stone, so she took the usual weight in each corner and found the middle of the four. But
her own corner was small, because of the stairs, and her stones were large. The answer was
wrong, and the cart that came for the sand was too light for its load.

"The parts are not equal," said the old woman, "and they never will be. A hall has stairs,
and a door, and a place for the fire. Say how many stones you have as well as what they
weigh. And if one day you have no stones at all, say that too, or the others will stand
and wait for you until it is dark."

The summer went by. The waves grew from the walls towards the middle of the hall, and the
boats came after the waves, and the birds came after the boats. Every evening the old woman
climbed to the gallery and looked down. Where the floor was unlike the drawing she said so,
and every morning the pupils moved a few stones a little way. No morning changed much, but
there were a great many mornings.

The fish was the hardest, for it lay across both lines. Its head was in one corner and its
tail in another, and the pupil who had the eye could not see the fin. They did not cut the
fish where the string cut the floor. They moved the string a little, so that every scale
belonged whole to one pair of hands, and they wrote down where they had moved it.

One night the second pupil dreamed of a red boat, and in the morning he began to lay it,
though the drawing showed a green one. Half of the boat was his, and half was his
neighbour's. They met at the line before noon and saw at once that something was wrong.

"It is good that you stopped," said the old woman. "A floor that is late is a small
trouble. A floor that is wrong, and looks finished, is a trouble for a hundred years."

The fleet came home on a grey day in the autumn. The sailors left their boots at the door
and walked out over the water, and the children lay down on the great blue fish to count
its scales. The mayor went up and down with a lamp, looking for the place where the string
had been, but he could not find it.

"It looks like the work of one pair of hands," he said.

"It is one picture," said the old woman. "How many hands there were is no business of the
picture's. Give me a larger hall and I will bring forty pupils, and it will be the same
sea."

Then the fiddles began, and the whole town danced on the waves until the morning.
)";
