"""Holds the text for quantizing a language model, where the user gives none. A language model wrote it for this file.

`PASSAGES` judge the file, and nothing is calibrated on them. `PROMPTS` are what the model continues, to write its own
calibration text. Every second one, from the first, is a request, which a chat model gets through its template.
"""

PASSAGES = (
    "The last ferry had already left when Marta reached the harbour, so she sat down on her suitcase and counted the "
    "money in her coat. It was enough for a room or for a meal, but not for both. An old man who was mending a net "
    'looked up and asked where she wanted to go. "To the island," she said. "My brother is getting married in the '
    'morning." He thought about it for a while, and then he pointed to a small blue boat at the end of the pier.',
    "Bread rises because yeast feeds on the sugars in flour and gives off carbon dioxide. The gas would simply escape "
    "if it were not for gluten, a network of proteins that forms when flour is mixed with water. Kneading makes this "
    "network stronger, so that it can hold thousands of tiny bubbles. In the oven the bubbles expand, the yeast dies "
    "at about 60 degrees Celsius, and the starch sets. That is why a loaf keeps its shape after it has cooled down.",
    "Before you install the update, make a copy of your files and check that the battery is at least half full. Open "
    "the settings, choose the name of your device, and press the button at the bottom of the page. The download "
    "usually takes between 10 and 15 minutes. Do not turn off the computer while the screen is dark. If an error "
    "message appears, write down its number, restart the machine, and try again with a different network connection.",
    "Dear Mr. Okafor,\n\nThank you for your letter of 12 March about the library. The town council discussed the "
    "matter on Tuesday and agreed that the building should stay open on Saturdays, at least until the end of the "
    "year. However, the roof needs to be repaired, and we do not yet know how much that will cost. Would you be "
    "willing to speak at our next meeting? Many of the members have never heard from the people who use it most.",
)

PROMPTS = (
    "Explain in simple words why the sky is blue during the day, but turns red and orange at sunset.",
    "It was nearly midnight when the detective finally noticed the muddy footprints under the kitchen window.",
    "Write a Python function that takes a list of numbers and returns the two that lie closest together.",
    "The Roman Empire reached its greatest size in 117 AD, when it stretched from Britain to the Persian Gulf.",
    "I have three eggs, some rice and half an onion. What can I cook tonight, and how long will it take?",
    "Shares fell by 2.4% on Friday after the central bank warned that interest rates would stay high next year.",
    "A train travels 180 km in 2 hours and 15 minutes. What is its average speed? Show each step.",
    '"You never listen to me," said Tom, slamming the door. His grandmother sighed and put down her tea.',
    "Give me five tips for a job interview, as a numbered list with one short sentence for each tip.",
    "Vaccines train the immune system to recognize a virus or a bacterium without causing the disease itself.",
    "Translate into French and German: We would like to book a table for four people at eight o'clock.",
    "import json\n\ndef load_settings(path):\n    with open(path) as file:\n        return json.load(file)\n",
    "What is the difference between weather and climate, and how do scientists measure each of them?",
    "The home team scored twice in the final ten minutes, and won the championship for the first time since 1998.",
    "Write a short poem about a lighthouse in winter, and then say what feeling you wanted it to give.",
    "This agreement may be ended by either party with thirty days' written notice, subject to section 4(b).",
    "My neighbour's dog barks all night and I can't sleep. How do I bring it up without starting a fight?",
    "La ciudad de Sevilla es famosa por su catedral, sus patios llenos de flores y sus veranos muy calurosos.",
    "Summarize the main arguments for and against nuclear power, for a reader who is twelve years old.",
    "I bought these headphones last month and honestly they're great, although the case feels a bit cheap.",
    "Plan a weekend in Tokyo for two people who like museums, street food and long walks in parks.",
    "In mathematics, a prime number is a whole number greater than 1 whose only divisors are 1 and itself.",
    "Who painted the Mona Lisa, where does it hang today, and why do so many people come to see it?",
    "Elephants live in family groups led by the oldest female, who remembers where to find water in a drought.",
)
