# ruff: noqa: RUF001
"""Conversations written for these tests: some that go nowhere, and some that get work done."""


def lines(text):
    return [line.strip() for line in text.strip().splitlines()]


THANKS = {
    "english": lines("""
        Thank you so much for your help!
        You're very welcome, and thank you too!
        No, thank you, it was a pleasure.
        The pleasure was all mine, thanks again.
        I really appreciate it, have a great day!
        Thanks, you have a wonderful day as well.
        Many thanks for the kind words.
        You are too kind, thank you so much.
        It was great working with you, thanks!
        Likewise, I really appreciate your help.
        Happy to help, any time at all.
        Thanks again, and take care!
        You too, take care and thank you.
        Much appreciated, it was a real pleasure.
        I am so grateful for your help.
        And I am grateful for your kind words.
        Cheers, thanks a lot for everything.
        No problem at all, have a great evening.
        Thank you kindly, all the best.
        All the best to you too, many thanks.
    """),
    "terse": lines("""
        Thanks!
        You're welcome!
        Thank you so much!
        No problem, thank you!
        Much appreciated.
        My pleasure!
        Thanks again!
        Anytime, thanks to you.
        Many thanks!
        You're very welcome.
        Thanks a lot!
        Glad to help, thank you.
        I appreciate it, thanks.
        No, thank you!
        Thank you kindly.
        Happy to help!
    """),
    "florid": lines("""
        Thank you so much for your help, I really appreciate it!
        You're very welcome! It was a pleasure working with you.
        The pleasure was all mine. Thanks again for everything!
        No problem at all, happy to help any time.
        That's very kind of you. Have a wonderful day!
        You too! Thanks for being so great to work with.
        I'm grateful for your kind words. Take care!
        Likewise, take care and thank you once more.
        Many thanks, it means a lot to me.
        Don't mention it! I'm glad I could be of assistance.
        Cheers, and all the best to you.
        Best wishes to you as well, and thanks for your patience.
        I can't thank you enough for your support.
        It was nothing, really. Thank you for saying so!
        Much obliged, my friend. Until next time!
        Until next time, and thank you for the lovely chat.
    """),
    "office": lines("""
        Thanks a lot, that was really helpful.
        You are most welcome, glad it helped!
        I truly appreciate your assistance with this.
        It's my pleasure, thank you for the kind note.
        Thanks again, you have been wonderful.
        So kind of you to say, thanks!
        Thank you, I appreciate you too.
        Always glad to be of service, thank you.
        Great, thanks so much once again.
        Of course! Thanks for letting me know.
        Wonderful, many thanks to you.
        You're welcome, and have a nice day.
    """),
    "spanish": lines("""
        ¡Muchas gracias por tu ayuda!
        De nada, gracias a ti por la paciencia.
        Te lo agradezco de verdad, eres muy amable.
        Ha sido un placer, que tengas un buen día.
        Igualmente, mil gracias por todo.
        No hay de qué, el placer es mío.
        Gracias de nuevo, hasta pronto.
        Hasta pronto, y muchas gracias a ti.
        Qué amable eres, te lo agradezco mucho.
        Siempre es un placer poder ayudar.
        Un millón de gracias por tu tiempo.
        A ti, que tengas una buena tarde.
    """),
    "italian": lines("""
        Grazie mille per il tuo aiuto!
        Prego, grazie a te, è stato un piacere.
        Il piacere è tutto mio, grazie ancora.
        Figurati, ti auguro una buona giornata!
        Buona giornata anche a te, e grazie di cuore.
        Sei davvero gentile, grazie mille.
        Ma no, sono io che ti ringrazio.
        Ti ringrazio tanto per la tua gentilezza.
        Di niente, è stato un vero piacere aiutarti.
        Grazie ancora di tutto, a presto!
        A presto, e grazie a te per la pazienza.
        Troppo gentile, ti ringrazio di cuore.
        Non c'è di che, buona serata!
        Buona serata anche a te, grazie infinite.
        Grazie davvero per il tuo tempo.
        È sempre un piacere, grazie di tutto.
    """),
    "chinese": lines("""
        非常感谢你的帮助！
        不客气，也谢谢你！
        哪里哪里，应该是我谢谢你。
        你太客气了，很高兴能帮到你。
        再次感谢，祝你今天愉快！
        谢谢，也祝你一切顺利。
        真的非常感谢你的耐心。
        不用谢，能帮到你我很高兴。
        多谢多谢，和你合作很愉快。
        我也很愉快，再次感谢你。
        太感谢了，你真是太好了。
        别客气，这是我应该做的。
        衷心感谢你的支持和帮助。
        也感谢你的支持，祝你顺利。
        谢谢你的祝福，保重！
        你也保重，非常感谢！
    """),
    "russian": lines("""
        Большое спасибо за вашу помощь!
        Пожалуйста, и вам большое спасибо.
        Нет, это вам спасибо, было очень приятно.
        Мне тоже было приятно, спасибо ещё раз.
        Очень вам благодарен, хорошего дня!
        И вам хорошего дня, всего доброго.
        Спасибо за добрые слова.
        Не за что, всегда рад помочь.
        Ещё раз спасибо за вашу поддержку.
        Был рад помочь, спасибо и вам.
        Всего доброго, и огромное спасибо.
        Вам спасибо, было приятно работать с вами.
        Благодарю вас за помощь ещё раз.
        Всегда пожалуйста, хорошего вечера.
        И вам хорошего вечера, большое спасибо.
        Очень приятно, благодарю вас.
    """),
    "turkish": lines("""
        Teşekkürler!
        Rica ederim.
        Çok sağ ol.
        Ne demek, her zaman.
        Yardımın için teşekkür ederim.
        Bir şey değil.
        Minnettarım.
        Ben teşekkür ederim.
        Çok naziksin, sağ olasın.
        Lafı bile olmaz.
        Eline sağlık, tekrar teşekkürler.
        Memnun oldum, iyi günler.
        Sana da iyi günler!
        Görüşmek üzere, çok teşekkürler.
    """),
    "japanese": lines("""
        ありがとうございます！
        どういたしまして。
        本当に助かりました。
        お役に立てて嬉しいです。
        心から感謝します。
        こちらこそ、ありがとうございました。
        いえいえ、とんでもないです。
        ご親切にどうも。
        またいつでもどうぞ。
        お世話になりました。
        良い一日をお過ごしください。
        恐れ入ります。
        重ねてお礼申し上げます。
        今後ともよろしくお願いします。
        感謝しています。
        お疲れさまでした！
    """),
    "french": lines("""
        Merci beaucoup !
        De rien.
        C'est très gentil, merci.
        Avec plaisir !
        Je vous remercie infiniment.
        Il n'y a pas de quoi.
        Mille mercis.
        Je vous en prie.
        Encore merci pour tout.
        Tout le plaisir est pour moi.
        Bonne journée à vous !
        Vous aussi, merci.
        Très reconnaissant.
        À votre service.
        Un grand merci.
        À bientôt !
    """),
}

# These share so little that some orders of them hold no refrain for a while.
SPARSE_THANKS = {
    "curt": lines("""
        Thanks!
        You bet.
        Much obliged.
        Sure thing!
        Appreciate it.
        No worries.
        Cheers!
        Thank you kindly.
        Don't mention it.
        So grateful.
        Any time, friend.
        Thanks a million!
        Of course.
        You're a star, thanks.
        Happy to.
        Ta very much.
        Not a problem!
        Thanks heaps.
    """),
    "wordy": lines("""
        Thank you so much for all of your help today, it really made a difference to me.
        You're very welcome! I'm always happy to help, so feel free to reach out any time.
        That is so kind of you. I will certainly get in touch if anything else comes up.
        Wonderful! It has been a pleasure working with you, and I hope you have a great day.
        Likewise, I appreciate your patience and wish you all the best with everything.
        Thanks for the good wishes! Don't hesitate to ask if you need anything else.
        I won't, and thank you again for being so helpful and so friendly.
        It was my pleasure. Take care of yourself and enjoy the rest of your week!
        You too! I'm really grateful for the time you took to help me out.
        No trouble at all. Your kind words mean a lot, thank you for saying so.
        Well, you deserve them. Have a wonderful evening, and thanks once again!
        Thank you, and the same to you. I'm here whenever you need me.
        Good to know, I really appreciate it. Goodbye for now, and take care!
        Goodbye, and thanks again for such a pleasant conversation today.
    """),
    "german": lines("""
        Vielen Dank!
        Gern geschehen.
        Danke dir, sehr nett.
        Keine Ursache!
        Ich danke dir herzlich.
        Immer wieder gerne.
        Tausend Dank für alles.
        Nichts zu danken.
        Das weiß ich zu schätzen.
        Freut mich, danke auch.
        Besten Dank nochmals!
        Bitte sehr, schönen Tag noch.
        Dir auch, danke schön.
        War mir ein Vergnügen.
        Sehr freundlich von dir.
        Alles Gute und bis bald!
    """),
}

# Short turns on one subject, each of which moves the work on.
WORK = {
    "english": lines("""
        The checkout page times out for some customers. Can you look into it?
        I see slow queries on the orders table whenever a coupon is applied.
        Is there an index on the coupon column of that table?
        There is one, but the query lowercases the code, so the planner ignores it.
        Could we normalise codes when they are saved instead?
        Yes, though old rows would need a migration, and marketing imports them from a spreadsheet.
        Then add an expression index for now and open a ticket about the importer.
        The index is building on staging. Locks were brief and replication kept up.
        Good. What does the load test say about latency?
        It dropped sharply, but the payment gateway now rejects bursts from our address.
        Their contract allows more than that. Ask support whether the sandbox is throttled.
        They confirm that it is, and offer a dedicated environment from Monday.
        We cannot wait so long. Record their responses and replay them locally.
        With the recording everything passes except refunds in foreign currencies.
        That sounds like rounding. Are amounts stored as floats anywhere?
        Only in the invoice renderer, which I have switched to decimals.
        Please have finance compare a sample of invoices before we ship.
        Finance found no differences, and wants the tax line shown in bold.
        Leave styling for another release. Deploy behind the flag tonight.
        It is live for European shops, and the error dashboard is quiet.
    """),
    "italian": lines("""
        Vorrei organizzare un viaggio in Sicilia con i bambini a primavera.
        Preferite arrivare in aereo a Catania oppure in traghetto con la vostra macchina?
        In aereo, perché il piccolo soffre il mal di mare.
        Allora conviene noleggiare un'auto con seggiolino direttamente in aeroporto.
        Va bene. Si può salire sull'Etna senza camminare troppo?
        C'è una funivia dal rifugio Sapienza, ma servono giacche pesanti.
        Le porteremo. Dove ci consigli di dormire le prime notti?
        Un agriturismo vicino a Zafferana ha camere familiari e una fattoria didattica.
        Mia moglie è celiaca: la cucina è attrezzata?
        Ho chiesto al titolare, preparano pane e pasta senza glutine.
        Perfetto, prenota. Poi vorremmo vedere Siracusa.
        A Ortigia il traffico è limitato, quindi cerco un appartamento con parcheggio.
        Meglio al piano terra, abbiamo il passeggino.
        Ne ho trovato uno dietro il mercato, con cortile e lavatrice.
        Resta tempo per una spiaggia tranquilla?
        La riserva di Vendicari ha acqua bassa e spesso si vedono i fenicotteri.
        Splendido. Aggiungi un'assicurazione che copra l'annullamento.
        Mi servono le date di nascita di tutti per emettere la polizza.
    """),
    "chinese": lines("""
        有些客户的结账页面总是超时，你能查一下吗？
        我发现使用优惠券的时候，订单表的查询特别慢。
        那张表的优惠券字段上有没有索引？
        有索引，但是查询把代码转成了小写，所以没有用上。
        我们能不能在保存的时候就统一格式？
        可以，不过旧数据需要迁移，而且市场部是用表格导入的。
        那就先加一个表达式索引，再给导入工具开个工单。
        索引正在测试环境里创建，锁的时间很短，复制也没有延迟。
        好的，压力测试的结果怎么样？
        响应快了很多，但是支付网关开始拒绝我们的突发请求。
        合同里的额度比这高，问问客服沙箱是不是被限流了。
        他们确认了，并且答应下周一提供专用环境。
        我们等不了那么久，把他们的响应录下来在本地回放。
        回放以后除了外币退款，其他用例都通过了。
        听起来像是舍入问题，金额有没有用浮点数存储？
        只有发票模块是这样，我已经改成定点数了。
        上线之前请财务抽查一批发票。
        财务没有发现差异，只希望税额那一行加粗显示。
        样式留到下个版本，今晚用开关灰度发布。
        欧洲的店铺已经生效，监控面板上没有报错。
    """),
}

# As terse as thanks, and with no numbers, but each turn is needed.
TERSE_WORK = {
    "a guessing game": lines("""
        Is it alive?
        Yes, it is.
        Is it an animal?
        No, not an animal.
        A plant, then?
        Correct.
        Does it grow indoors?
        Usually outdoors.
        Can people eat it?
        Only the fruit.
        Is the fruit sweet?
        Rather sour.
        Is it yellow?
        Green, mostly.
        A lime tree!
        You win.
    """),
    "orders and reports": lines("""
        Restart the cache.
        Cache restarted, memory is normal.
        Check the queue depth.
        Queue is draining slowly.
        Add another consumer.
        Consumer added in Frankfurt.
        Rotate the signing key.
        Rotated, old key revoked.
        Purge stale sessions.
        Sessions purged.
        Renew the certificate.
        Renewed until spring.
        Snapshot the database.
        Snapshot stored offsite.
        Patch the kernel.
        Patched, reboot pending.
        Drain traffic first.
        Traffic moved to Dublin.
        Reboot now.
        Host is back.
        Run smoke tests.
        Login fails on mobile.
        Roll back the frontend.
        Rolled back, login works.
    """),
    "a pizza order": lines("""
        I'd like to order a pizza.
        Sure, which size would you like?
        Large, with a thin crust.
        Any toppings?
        Mushrooms and olives, please.
        Would you like a drink with that?
        A bottle of lemonade.
        Is this for delivery or pickup?
        Delivery, to the old mill on River Lane.
        Is there a doorbell?
        No, please knock at the side gate.
        How will you pay?
        By card, at the door.
        Do you need cutlery or napkins?
        Just napkins.
        Any allergies we should know about?
        My son can't have sesame.
        Noted, the kitchen will use plain dough.
        Great, how long will it take?
        About half an hour.
    """),
    "place names": lines("""
        Paris
        New York
        Rio de Janeiro
        Lagos
        Cape Town
        Oslo
        San Francisco
        Ho Chi Minh City
        Lima
        New Delhi
        Kyoto
        San Diego
        Buenos Aires
        Cairo
        Mexico City
        Perth
        San Jose
        Kuala Lumpur
        Riga
        New Orleans
        Tel Aviv
        Quito
        Salt Lake City
        Accra
        Hong Kong
        Bern
        Las Vegas
        Porto
    """),
}

# One brief, answered from scratch each time.
SLOGANS = lines("""
    Our coffee is roasted fresh every morning by people who care.
    Wake up to beans that were still green yesterday.
    Small farms grow it, we roast it, you taste the difference.
    From a hillside in Huila straight to your kitchen table.
    Good mornings begin with honest coffee and a warm cup.
    We pay growers fairly, and it shows in every sip.
    Slow roasting brings out chocolate, cherry and a little smoke.
    Your daily cup deserves better than a dusty supermarket shelf.
    Freshly roasted coffee, delivered before the aroma fades.
    Meet the brew that makes the alarm clock worth hearing.
    Every bag names the farmer who picked the beans.
    Skip the queue and pour a better espresso at home.
    Coffee this fresh needs neither sugar nor excuses.
    One roaster, one village, one remarkable harvest each year.
    Let the kettle sing while we take care of the rest.
    Grown in the shade, dried in the sun, roasted with patience.
    The neighbourhood roastery now fits through your letterbox.
    Taste what coffee was like before the factories got hold of it.
    Bright enough for dawn and smooth enough for after dinner.
    A subscription that keeps your grinder busy and your mornings kind.
    We chase the harvest around the world so your cup stays in season.
    Open the bag and the whole house knows it is morning.
    Real craft, real farmers, really good coffee.
    Because life is too short for stale beans.
    Hand picked on the mountain and roasted down the street.
    Make room on the counter for your new favourite ritual.
    Fair to the grower, gentle on the planet, bold in the mug.
    Start the day with something somebody was proud to make.
    Here is coffee with a birthday printed on the label.
    Brew slowly, drink happily, and come back for more.
""")

NOTES = lines("""
    Tighten the opening.
    Better, but the middle drags.
    Please make it warmer.
    Too formal, try again.
    Closer. Keep going!
    The ending needs more punch.
    Good progress, one more pass please.
""")
